# After a change here, `onceward check` says whether the queue still keeps the guarantee.
Transform: AWS::Serverless-2016-10-31
Description: Posts each transfer exactly once to a ledger in PostgreSQL

Parameters:
  AlarmEmail: {Type: String, Default: "", AllowedPattern: '^(\S+@\S+)?$'}

Conditions:
  HasAlarmEmail: !Not [!Equals [!Ref AlarmEmail, ""]]

Resources:
  LedgerFunction:  # a database in a VPC also needs VpcConfig here: see README.md
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: functions/ledger
      Handler: app.consumer
      Runtime: python3.13
      Architectures: [arm64]
      MemorySize: 1024
      Timeout: 30
      Layers: [!Ref OncewardLayer]
      Role: !GetAtt LedgerRole.Arn
      LoggingConfig: {LogGroup: !Ref LedgerLogs}
      Environment:
        Variables:
          AWS_ENDPOINT_URL: !Ref AWS::NoValue  # `sam local invoke` sets only what is declared
          ONCEWARD_LOCAL_DATABASE: !Ref AWS::NoValue  # likewise
          DATABASE_SECRET: !Sub ${AWS::StackName}/database  # a secret that you make: see README.md
          ONCEWARD_PARTIAL_RESPONSES: "true"  # declares that every mapping has FunctionResponseTypes
          ONCEWARD_STORE: postgres  # tells local runs and the commands where the receipts are
          POWERTOOLS_SERVICE_NAME: !Ref AWS::StackName
      Events:
        Messages:
          Type: SQS
          Properties:
            Queue: !GetAtt LedgerQueue.Arn
            BatchSize: 100
            MaximumBatchingWindowInSeconds: 1
            FunctionResponseTypes: [ReportBatchItemFailures]
            ScalingConfig: {MaximumConcurrency: 10}  # each invocation has its own connections

  LedgerRole:  # spelt out, because the role that SAM would write may read every queue in the account
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: "sts:AssumeRole"}
      Policies:
        - PolicyName: ledger
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: secretsmanager:GetSecretValue
                Resource: !Sub "arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}\
                  :secret:${AWS::StackName}/database-??????"
              - Effect: Allow
                Action: [sqs:ReceiveMessage, sqs:DeleteMessage, sqs:ChangeMessageVisibility,
                         sqs:GetQueueAttributes]
                Resource: !GetAtt LedgerQueue.Arn
              - Effect: Allow
                Action: [logs:CreateLogStream, logs:PutLogEvents]
                Resource: !GetAtt LedgerLogs.Arn

  LedgerLogs: {Type: AWS::Logs::LogGroup, Properties: {RetentionInDays: 30}}

  LedgerQueue:
    Type: AWS::SQS::Queue
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      SqsManagedSseEnabled: true
      VisibilityTimeout: 190  # at least six timeouts and the batching window
      MessageRetentionPeriod: 604800  # 7 days, so a dead letter is kept for at least 7 more
      RedrivePolicy: {deadLetterTargetArn: !GetAtt LedgerDeadLetters.Arn, maxReceiveCount: 10}

  LedgerDeadLetters:
    Type: AWS::SQS::Queue
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties: {SqsManagedSseEnabled: true, MessageRetentionPeriod: 1209600}

  OncewardLayer:
    Type: AWS::Serverless::LayerVersion
    Metadata: {BuildMethod: makefile, BuildArchitecture: arm64}
    Properties:
      LayerName: !Sub ${AWS::StackName}-onceward
      ContentUri: ../starter/layer
      CompatibleRuntimes: [python3.13]
      CompatibleArchitectures: [arm64]
      RetentionPolicy: Delete

  Ledger:  # the alarms and the dashboard; give each consumer a block like this
    Type: AWS::Serverless::Application
    Properties:
      Location: ../starter/stacks/alarms.yaml
      Parameters:
        Function: !Ref LedgerFunction
        Queue: !GetAtt LedgerQueue.QueueName
        DeadLetters: !GetAtt LedgerDeadLetters.QueueName
        Relay: none
        AlarmTopic: !Ref AlarmTopic

  AlarmTopic: {Type: AWS::SNS::Topic}  # not encrypted, because CloudWatch cannot use AWS's own key

  AlarmSubscription:  # the address must confirm the e-mail that SNS sends
    Type: AWS::SNS::Subscription
    Condition: HasAlarmEmail
    Properties: {TopicArn: !Ref AlarmTopic, Protocol: email, Endpoint: !Ref AlarmEmail}

Outputs:
  LedgerQueueUrl: {Value: !Ref LedgerQueue}
  AlarmTopicArn: {Value: !Ref AlarmTopic}
