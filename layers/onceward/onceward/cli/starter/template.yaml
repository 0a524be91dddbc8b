AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: Awards loyalty points exactly once for each purchase

Globals:
  Function:
    Runtime: python3.13
    Architectures: [arm64]
    MemorySize: 1024
    Timeout: 30
    Layers: [!Ref OncewardLayer]
    Environment:
      Variables:
        AWS_ENDPOINT_URL: !Ref AWS::NoValue  # `sam local invoke --env-vars` sets only what is declared
        IDEMPOTENCY_TABLE: !Ref IdempotencyTable
        POWERTOOLS_SERVICE_NAME: !Ref AWS::StackName

# After a change here, `onceward check` says whether the guarantee still holds.
Resources:
  PointsFunction:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: functions/points
      Handler: app.consumer
      LoggingConfig: {LogGroup: !Ref PointsLogs}
      Environment:
        Variables:
          CUSTOMERS_TABLE: !Ref CustomersTable
          NEWS_TOPIC_ARN: !Ref NewsTopic
      Policies:
        - SQSPollerPolicy: {QueueName: !GetAtt PointsQueue.QueueName}
        - DynamoDBCrudPolicy: {TableName: !Ref IdempotencyTable}
        - DynamoDBCrudPolicy: {TableName: !Ref CustomersTable}
      Events:
        Messages:
          Type: SQS
          Properties:
            Queue: !GetAtt PointsQueue.Arn
            BatchSize: 100
            MaximumBatchingWindowInSeconds: 1
            FunctionResponseTypes: [ReportBatchItemFailures]
            ScalingConfig: {MaximumConcurrency: 10}

  PointsLogs:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: 30

  PointsQueue:
    Type: AWS::SQS::Queue
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      SqsManagedSseEnabled: true
      VisibilityTimeout: 190  # at least six timeouts and the batching window
      MessageRetentionPeriod: 604800  # 7 days, so a dead letter is kept for at least 7 more
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt PointsDeadLetters.Arn
        maxReceiveCount: 10

  PointsDeadLetters:
    Type: AWS::SQS::Queue
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      SqsManagedSseEnabled: true
      MessageRetentionPeriod: 1209600

  CustomersTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions: [{AttributeName: customer_id, AttributeType: S}]
      KeySchema: [{AttributeName: customer_id, KeyType: HASH}]
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}

  NewsTopic:
    Type: AWS::SNS::Topic
    Properties:
      KmsMasterKeyId: alias/aws/sns

  # Sends what handlers publish, once it has committed.
  RelayFunction:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: functions/relay
      Handler: app.relay
      LoggingConfig: {LogGroup: !Ref RelayLogs}
      Policies:
        # One line for each destination; the relay parks messages for any other. A queue takes
        # SQSSendMessagePolicy, and a bus events:PutEvents and events:DescribeEventBus.
        - SNSPublishMessagePolicy: {TopicName: !GetAtt NewsTopic.TopicName}
        - Statement:
            - {Effect: Allow, Action: "dynamodb:PutItem", Resource: !GetAtt IdempotencyTable.Arn}
      Events:
        Receipts:
          Type: DynamoDB
          Properties:
            Stream: !GetAtt IdempotencyTable.StreamArn
            StartingPosition: TRIM_HORIZON
            BatchSize: 100
            BisectBatchOnFunctionError: true
            FunctionResponseTypes: [ReportBatchItemFailures]
            FilterCriteria:
              Filters:
                - Pattern: '{"dynamodb": {"NewImage": {"outbox": {"S": [{"exists": true}]}}}}'

  RelayLogs:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: 30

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
    Metadata:
      BuildMethod: makefile
      BuildArchitecture: arm64
    Properties:
      LayerName: !Sub ${AWS::StackName}-onceward
      ContentUri: layer
      CompatibleRuntimes: [python3.13]
      CompatibleArchitectures: [arm64]
      RetentionPolicy: Delete

  # Subscribe to this topic. It is not encrypted, because CloudWatch cannot use AWS's managed key.
  AlarmTopic:
    Type: AWS::SNS::Topic

  PointsDeadLettersAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A message was dead-lettered. Run `onceward dlq list`.
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{Name: QueueName, Value: !GetAtt PointsDeadLetters.QueueName}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

  RelayLagAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The relay is over 5 minutes behind. Its stream keeps 24 hours.
      Namespace: AWS/Lambda
      MetricName: IteratorAge
      Dimensions: [{Name: FunctionName, Value: !Ref RelayFunction}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 300000
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

  RelayParkedAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The relay parked messages. Fix the destination, then `onceward outbox replay`.
      Namespace: Onceward
      MetricName: Parked
      Dimensions: [{Name: service, Value: !Ref AWS::StackName}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

Outputs:
  PointsQueueUrl:
    Value: !Ref PointsQueue
  CustomersTableName:
    Value: !Ref CustomersTable
  NewsTopicArn:
    Value: !Ref NewsTopic
  AlarmTopicArn:
    Value: !Ref AlarmTopic
