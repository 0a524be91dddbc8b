# After a change here, `onceward check` says whether the guarantee still holds.
Transform: AWS::Serverless-2016-10-31
Description: Awards loyalty points exactly once for each purchase

Parameters:
  AlarmEmail: {Type: String, Default: "", AllowedPattern: '^(\S+@\S+)?$'}

Conditions:
  HasAlarmEmail: !Not [!Equals [!Ref AlarmEmail, ""]]

Globals:  # these do not reach the relay, whose settings are in stacks/relay.yaml
  Function:
    Runtime: python3.13
    Architectures: [arm64]
    MemorySize: 1024
    Timeout: 30
    Layers: [!Ref OncewardLayer]
    Environment:
      Variables:
        AWS_ENDPOINT_URL: !Ref AWS::NoValue  # `sam local invoke` sets only what is declared
        IDEMPOTENCY_TABLE: !Ref IdempotencyTable
        ONCEWARD_PARTIAL_RESPONSES: "true"  # declares that every mapping has FunctionResponseTypes
        POWERTOOLS_SERVICE_NAME: !Ref AWS::StackName

Resources:
  PointsFunction:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: functions/points
      Handler: app.consumer
      Role: !GetAtt PointsRole.Arn
      LoggingConfig: {LogGroup: !Ref PointsLogs}
      Environment:
        Variables:
          CUSTOMERS_TABLE: !Ref CustomersTable
          NEWS_TOPIC_ARN: !Ref NewsTopic
      Events:
        Messages:
          Type: SQS
          Properties:
            Queue: !GetAtt PointsQueue.Arn
            BatchSize: 100
            MaximumBatchingWindowInSeconds: 1
            FunctionResponseTypes: [ReportBatchItemFailures]
            ScalingConfig: {MaximumConcurrency: 10}

  PointsRole:  # spelt out, because the role that SAM would write may read every queue in the account
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: "sts:AssumeRole"}
      Policies:
        - PolicyName: points
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              # Add each table that the handler touches. tx.put also needs dynamodb:PutItem, and
              # tx.delete needs dynamodb:DeleteItem.
              - Effect: Allow
                Action: [dynamodb:GetItem, dynamodb:BatchGetItem, dynamodb:ConditionCheckItem,
                         dynamodb:UpdateItem]
                Resource: !GetAtt CustomersTable.Arn
              - Effect: Allow
                Action: [dynamodb:GetItem, dynamodb:BatchGetItem, dynamodb:PutItem,
                         dynamodb:BatchWriteItem, dynamodb:DeleteItem]  # the last is for tx.call
                Resource: !GetAtt IdempotencyTable.Arn
              - Effect: Allow
                Action: [sqs:ReceiveMessage, sqs:DeleteMessage, sqs:ChangeMessageVisibility,
                         sqs:GetQueueAttributes]
                Resource: !GetAtt PointsQueue.Arn
              - Effect: Allow
                Action: [logs:CreateLogStream, logs:PutLogEvents]
                Resource: !GetAtt PointsLogs.Arn

  PointsLogs: {Type: AWS::Logs::LogGroup, Properties: {RetentionInDays: 30}}

  PointsQueue:
    Type: AWS::SQS::Queue
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      SqsManagedSseEnabled: true
      VisibilityTimeout: 190  # at least six timeouts and the batching window
      MessageRetentionPeriod: 604800  # 7 days, so a dead letter is kept for at least 7 more
      RedrivePolicy: {deadLetterTargetArn: !GetAtt PointsDeadLetters.Arn, maxReceiveCount: 10}

  PointsDeadLetters:
    Type: AWS::SQS::Queue
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties: {SqsManagedSseEnabled: true, MessageRetentionPeriod: 1209600}

  CustomersTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions: [{AttributeName: customer_id, AttributeType: S}]
      KeySchema: [{AttributeName: customer_id, KeyType: HASH}]
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}

  NewsTopic: {Type: AWS::SNS::Topic, Properties: {KmsMasterKeyId: alias/aws/sns}}

  IdempotencyTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions: [{AttributeName: id, AttributeType: S}]
      KeySchema: [{AttributeName: id, KeyType: HASH}]
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      StreamSpecification: {StreamViewType: NEW_IMAGE}
      TimeToLiveSpecification: {AttributeName: expiration, Enabled: true}

  OncewardLayer:
    Type: AWS::Serverless::LayerVersion
    Metadata: {BuildMethod: makefile, BuildArchitecture: arm64}
    Properties:
      LayerName: !Sub ${AWS::StackName}-onceward
      ContentUri: layer
      CompatibleRuntimes: [python3.13]
      CompatibleArchitectures: [arm64]
      RetentionPolicy: Delete

  Relay:  # sends what handlers publish, once it has committed
    Type: AWS::Serverless::Application
    Properties:
      Location: stacks/relay.yaml
      Parameters:
        # For several, write !Sub "${NewsTopic},${OtherTopic}". Queues and Buses take ARNs too.
        Topics: !Ref NewsTopic
        Table: !Ref IdempotencyTable
        Stream: !GetAtt IdempotencyTable.StreamArn
        Layer: !Ref OncewardLayer
        Service: !Ref AWS::StackName
        AlarmTopic: !Ref AlarmTopic

  Points:  # the alarms and the dashboard; give each consumer a block like this
    Type: AWS::Serverless::Application
    Properties:
      Location: stacks/alarms.yaml
      Parameters:
        Function: !Ref PointsFunction
        Queue: !GetAtt PointsQueue.QueueName
        DeadLetters: !GetAtt PointsDeadLetters.QueueName
        Relay: !GetAtt Relay.Outputs.FunctionName
        AlarmTopic: !Ref AlarmTopic

  AlarmTopic: {Type: AWS::SNS::Topic}  # not encrypted, because CloudWatch cannot use AWS's own key

  AlarmSubscription:  # the address must confirm the e-mail that SNS sends
    Type: AWS::SNS::Subscription
    Condition: HasAlarmEmail
    Properties: {TopicArn: !Ref AlarmTopic, Protocol: email, Endpoint: !Ref AlarmEmail}

Outputs:
  PointsQueueUrl: {Value: !Ref PointsQueue}
  CustomersTableName: {Value: !Ref CustomersTable}
  NewsTopicArn: {Value: !Ref NewsTopic}
  AlarmTopicArn: {Value: !Ref AlarmTopic}
