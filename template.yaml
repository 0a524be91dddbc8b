AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: Onceward, with a ledger, its statements and an order book as example consumers

Parameters:
  PaymentApiUrl:
    Type: String
    Default: ""
    AllowedPattern: ^(https?://\S+)?$
    Description: Where orders are charged. Without it, orders record that the charge was skipped.
  AlarmEmail:
    Type: String
    Default: ""
    AllowedPattern: ^(\S+@\S+)?$
    Description: An address to subscribe to the alarms. It must confirm the e-mail that SNS sends.
  Tracing:
    Type: String
    Default: "false"
    AllowedValues: ["true", "false"]
    Description: Have Lambda trace the functions with X-Ray.

Conditions:
  HasAlarmEmail: !Not [!Equals [!Ref AlarmEmail, ""]]
  IsTraced: !Equals [!Ref Tracing, "true"]

Globals:
  Function:
    Runtime: python3.13
    Architectures: [arm64]
    MemorySize: 1024
    Timeout: 30
    Tracing: !If [IsTraced, Active, PassThrough]
    Layers: [!Ref OncewardLayer]
    Environment:
      Variables:
        AWS_ENDPOINT_URL: !Ref AWS::NoValue  # `sam local invoke --env-vars` sets only what is declared
        IDEMPOTENCY_TABLE: !Ref IdempotencyTable
        ONCEWARD_PARTIAL_RESPONSES: "true"  # declares that every mapping has FunctionResponseTypes
        ONCEWARD_TRACING: !Ref Tracing
        POWERTOOLS_SERVICE_NAME: !Ref AWS::StackName

# Each function has a role of its own: one that SAM writes may read every queue in the account.
# IAM has no action for a transaction. It checks each put, update, delete and condition inside it.
Resources:
  OncewardLayer:
    Type: AWS::Serverless::LayerVersion
    Metadata:
      BuildMethod: makefile
      BuildArchitecture: arm64
    Properties:
      LayerName: !Sub ${AWS::StackName}-onceward
      ContentUri: layers/onceward
      CompatibleRuntimes: [python3.13]
      CompatibleArchitectures: [arm64]
      RetentionPolicy: Delete

  IdempotencyTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions: [{AttributeName: id, AttributeType: S}]
      KeySchema: [{AttributeName: id, KeyType: HASH}]
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      SSESpecification: {SSEEnabled: true}
      TimeToLiveSpecification: {AttributeName: expiration, Enabled: true}
      StreamSpecification: {StreamViewType: NEW_IMAGE}

  # ---- Transfers: a ledger on a standard queue

  TransfersFunction:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: functions/transfers
      Handler: app.consumer
      Role: !GetAtt TransfersRole.Arn
      MemorySize: 1769  # one whole core
      LoggingConfig: {LogGroup: !Ref TransfersLogs}
      Environment:
        Variables:
          ACCOUNTS_TABLE: !Ref AccountsTable
          TRANSFERS_TABLE: !Ref TransfersTable
          LEDGER_TOPIC_ARN: !Ref LedgerTopic
      Events:
        Messages:
          Type: SQS
          Properties:
            Queue: !GetAtt TransfersQueue.Arn
            BatchSize: 100
            MaximumBatchingWindowInSeconds: 1
            FunctionResponseTypes: [ReportBatchItemFailures]
            ScalingConfig: {MaximumConcurrency: 4}

  TransfersRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: "sts:AssumeRole"}
      Policies:
        - PolicyName: transfers
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action:
                  - sqs:ReceiveMessage
                  - sqs:DeleteMessage
                  - sqs:ChangeMessageVisibility
                  - sqs:GetQueueAttributes
                Resource: !GetAtt TransfersQueue.Arn
              - Effect: Allow
                Action:
                  - dynamodb:GetItem
                  - dynamodb:BatchGetItem
                  - dynamodb:PutItem
                  - dynamodb:BatchWriteItem
                Resource: !GetAtt IdempotencyTable.Arn
              - Effect: Allow
                Action:
                  - dynamodb:GetItem
                  - dynamodb:BatchGetItem
                  - dynamodb:ConditionCheckItem
                  - dynamodb:PutItem
                  - dynamodb:UpdateItem
                Resource: !GetAtt AccountsTable.Arn
              - Effect: Allow
                Action:
                  - dynamodb:GetItem
                  - dynamodb:BatchGetItem
                  - dynamodb:ConditionCheckItem
                  - dynamodb:PutItem
                Resource: !GetAtt TransfersTable.Arn
              - Effect: Allow
                Action:
                  - logs:CreateLogStream
                  - logs:PutLogEvents
                Resource: !GetAtt TransfersLogs.Arn

  TransfersLogs:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: 30

  TransfersQueue:
    Type: AWS::SQS::Queue
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      SqsManagedSseEnabled: true
      VisibilityTimeout: 190  # at least six timeouts and the batching window
      MessageRetentionPeriod: 604800  # 7 days, which leaves a dead letter 7 more
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt TransfersDeadLetters.Arn
        maxReceiveCount: 10

  TransfersDeadLetters:
    Type: AWS::SQS::Queue
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      SqsManagedSseEnabled: true
      MessageRetentionPeriod: 1209600  # 14 days, the most that SQS allows

  AccountsTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions: [{AttributeName: account_id, AttributeType: S}]
      KeySchema: [{AttributeName: account_id, KeyType: HASH}]
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      SSESpecification: {SSEEnabled: true}

  TransfersTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions: [{AttributeName: transfer_id, AttributeType: S}]
      KeySchema: [{AttributeName: transfer_id, KeyType: HASH}]
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      SSESpecification: {SSEEnabled: true}

  LedgerTopic:
    Type: AWS::SNS::Topic
    Properties:
      KmsMasterKeyId: alias/aws/sns

  # ---- Statements: totals for each account, from the ledger's topic

  StatementsFunction:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: functions/statements
      Handler: app.consumer
      Role: !GetAtt StatementsRole.Arn
      MemorySize: 1769  # one whole core
      LoggingConfig: {LogGroup: !Ref StatementsLogs}
      Environment:
        Variables:
          STATEMENTS_TABLE: !Ref StatementsTable
      Events:
        Messages:
          Type: SQS
          Properties:
            Queue: !GetAtt StatementsQueue.Arn
            BatchSize: 100
            MaximumBatchingWindowInSeconds: 1
            FunctionResponseTypes: [ReportBatchItemFailures]
            ScalingConfig: {MaximumConcurrency: 4}

  StatementsRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: "sts:AssumeRole"}
      Policies:
        - PolicyName: statements
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action:
                  - sqs:ReceiveMessage
                  - sqs:DeleteMessage
                  - sqs:ChangeMessageVisibility
                  - sqs:GetQueueAttributes
                Resource: !GetAtt StatementsQueue.Arn
              - Effect: Allow
                Action:
                  - dynamodb:GetItem
                  - dynamodb:BatchGetItem
                  - dynamodb:PutItem
                  - dynamodb:BatchWriteItem
                Resource: !GetAtt IdempotencyTable.Arn
              - Effect: Allow
                Action:
                  - dynamodb:GetItem
                  - dynamodb:BatchGetItem
                  - dynamodb:ConditionCheckItem
                  - dynamodb:UpdateItem
                Resource: !GetAtt StatementsTable.Arn
              - Effect: Allow
                Action:
                  - logs:CreateLogStream
                  - logs:PutLogEvents
                Resource: !GetAtt StatementsLogs.Arn

  StatementsLogs:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: 30

  StatementsQueue:
    Type: AWS::SQS::Queue
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      SqsManagedSseEnabled: true
      VisibilityTimeout: 190
      MessageRetentionPeriod: 604800
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt StatementsDeadLetters.Arn
        maxReceiveCount: 10

  StatementsDeadLetters:
    Type: AWS::SQS::Queue
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      SqsManagedSseEnabled: true
      MessageRetentionPeriod: 1209600

  StatementsSubscription:
    Type: AWS::SNS::Subscription
    DependsOn: StatementsQueuePolicy
    Properties:
      TopicArn: !Ref LedgerTopic
      Protocol: sqs
      Endpoint: !GetAtt StatementsQueue.Arn
      RawMessageDelivery: true
      RedrivePolicy:  # without it, SNS drops what it cannot deliver
        deadLetterTargetArn: !GetAtt StatementsDeadLetters.Arn

  StatementsQueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref StatementsQueue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: sns.amazonaws.com}
            Action: sqs:SendMessage
            Resource: !GetAtt StatementsQueue.Arn
            Condition:
              ArnEquals:
                aws:SourceArn: !Ref LedgerTopic

  StatementsDeadLettersPolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref StatementsDeadLetters]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: sns.amazonaws.com}
            Action: sqs:SendMessage
            Resource: !GetAtt StatementsDeadLetters.Arn
            Condition:
              ArnEquals:
                aws:SourceArn: !Ref LedgerTopic

  StatementsTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions: [{AttributeName: account_id, AttributeType: S}]
      KeySchema: [{AttributeName: account_id, KeyType: HASH}]
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      SSESpecification: {SSEEnabled: true}

  # ---- Orders: an order book on a FIFO queue

  OrdersFunction:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: functions/orders
      Handler: app.consumer
      Role: !GetAtt OrdersRole.Arn
      LoggingConfig: {LogGroup: !Ref OrdersLogs}
      Environment:
        Variables:
          ORDERS_QUEUE_URL: !Ref OrdersQueue
          ORDERS_TABLE: !Ref OrdersTable
          STOCK_TABLE: !Ref StockTable
          PAYMENT_API_URL: !Ref PaymentApiUrl
      Events:
        Messages:
          Type: SQS
          Properties:
            Queue: !GetAtt OrdersQueue.Arn
            BatchSize: 10
            FunctionResponseTypes: [ReportBatchItemFailures]
            ScalingConfig: {MaximumConcurrency: 10}

  OrdersRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: "sts:AssumeRole"}
      Policies:
        - PolicyName: orders
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action:
                  - sqs:ReceiveMessage
                  - sqs:DeleteMessage
                  - sqs:ChangeMessageVisibility
                  - sqs:GetQueueAttributes
                Resource: !GetAtt OrdersQueue.Arn
              - Effect: Allow
                Action:
                  - dynamodb:GetItem
                  - dynamodb:BatchGetItem
                  - dynamodb:PutItem
                  - dynamodb:BatchWriteItem
                  - dynamodb:DeleteItem
                Resource: !GetAtt IdempotencyTable.Arn
              - Effect: Allow
                Action:
                  - dynamodb:GetItem
                  - dynamodb:BatchGetItem
                  - dynamodb:ConditionCheckItem
                  - dynamodb:PutItem
                  - dynamodb:UpdateItem
                Resource: !GetAtt OrdersTable.Arn
              - Effect: Allow
                Action:
                  - dynamodb:GetItem
                  - dynamodb:BatchGetItem
                  - dynamodb:ConditionCheckItem
                  - dynamodb:UpdateItem
                Resource: !GetAtt StockTable.Arn
              - Effect: Allow
                Action:
                  - logs:CreateLogStream
                  - logs:PutLogEvents
                Resource: !GetAtt OrdersLogs.Arn

  OrdersLogs:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: 30

  OrdersQueue:
    Type: AWS::SQS::Queue
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      QueueName: !Sub ${AWS::StackName}-orders.fifo
      FifoQueue: true
      SqsManagedSseEnabled: true
      VisibilityTimeout: 190
      MessageRetentionPeriod: 604800
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt OrdersDeadLetters.Arn
        maxReceiveCount: 10

  OrdersDeadLetters:
    Type: AWS::SQS::Queue
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      QueueName: !Sub ${AWS::StackName}-orders-dead-letters.fifo
      FifoQueue: true
      SqsManagedSseEnabled: true
      MessageRetentionPeriod: 1209600

  OrdersTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions: [{AttributeName: order_id, AttributeType: S}]
      KeySchema: [{AttributeName: order_id, KeyType: HASH}]
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      SSESpecification: {SSEEnabled: true}

  StockTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions: [{AttributeName: sku, AttributeType: S}]
      KeySchema: [{AttributeName: sku, KeyType: HASH}]
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      SSESpecification: {SSEEnabled: true}

  # ---- Relay: sends what consumers published

  Relay:
    Type: AWS::Serverless::Application
    DependsOn: StatementsSubscription  # a topic with no subscriber drops its messages
    Properties:
      Location: layers/onceward/onceward/cli/starter/stacks/relay.yaml
      Parameters:
        Topics: !Ref LedgerTopic
        Queues: !GetAtt OrdersQueue.Arn
        Table: !Ref IdempotencyTable
        Stream: !GetAtt IdempotencyTable.StreamArn
        Layer: !Ref OncewardLayer
        Service: !Ref AWS::StackName
        Tracing: !Ref Tracing
        AlarmTopic: !Ref AlarmTopic

  # ---- Tracing, and each consumer's alarms and dashboard

  TracingPolicy:
    Type: AWS::IAM::Policy
    Condition: IsTraced
    Properties:
      PolicyName: tracing
      Roles: [!Ref TransfersRole, !Ref StatementsRole, !Ref OrdersRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action:
              - xray:PutTraceSegments
              - xray:PutTelemetryRecords
            Resource: "*"  # these actions take no resource

  # CloudWatch cannot publish to a topic under AWS's own SNS key, so the alarms have their own.
  AlarmKey:
    Type: AWS::KMS::Key
    Properties:
      Description: !Sub Encrypts the alarms of ${AWS::StackName}
      EnableKeyRotation: true
      KeyPolicy:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal:
              AWS: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:root
            Action: kms:*
            Resource: "*"
          - Effect: Allow
            Principal: {Service: cloudwatch.amazonaws.com}
            Action:
              - kms:Decrypt
              - kms:GenerateDataKey*
            Resource: "*"

  AlarmTopic:
    Type: AWS::SNS::Topic
    Properties:
      KmsMasterKeyId: !Ref AlarmKey

  AlarmTopicPolicy:
    Type: AWS::SNS::TopicPolicy
    Properties:
      Topics: [!Ref AlarmTopic]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: cloudwatch.amazonaws.com}
            Action: sns:Publish
            Resource: !Ref AlarmTopic
            Condition:
              StringEquals:
                aws:SourceAccount: !Ref AWS::AccountId

  AlarmSubscription:
    Type: AWS::SNS::Subscription
    Condition: HasAlarmEmail
    Properties:
      TopicArn: !Ref AlarmTopic
      Protocol: email
      Endpoint: !Ref AlarmEmail

  Transfers:
    Type: AWS::Serverless::Application
    Properties:
      Location: layers/onceward/onceward/cli/starter/stacks/alarms.yaml
      Parameters:
        Function: !Ref TransfersFunction
        Queue: !GetAtt TransfersQueue.QueueName
        DeadLetters: !GetAtt TransfersDeadLetters.QueueName
        Relay: !GetAtt Relay.Outputs.FunctionName
        AlarmTopic: !Ref AlarmTopic

  Statements:
    Type: AWS::Serverless::Application
    Properties:
      Location: layers/onceward/onceward/cli/starter/stacks/alarms.yaml
      Parameters:
        Function: !Ref StatementsFunction
        Queue: !GetAtt StatementsQueue.QueueName
        DeadLetters: !GetAtt StatementsDeadLetters.QueueName
        Relay: !GetAtt Relay.Outputs.FunctionName
        AlarmTopic: !Ref AlarmTopic

  Orders:
    Type: AWS::Serverless::Application
    Properties:
      Location: layers/onceward/onceward/cli/starter/stacks/alarms.yaml
      Parameters:
        Function: !Ref OrdersFunction
        Queue: !GetAtt OrdersQueue.QueueName
        DeadLetters: !GetAtt OrdersDeadLetters.QueueName
        Fifo: "true"
        Relay: !GetAtt Relay.Outputs.FunctionName
        AlarmTopic: !Ref AlarmTopic

Outputs:
  TransfersQueueUrl:
    Value: !Ref TransfersQueue
  TransfersDeadLettersUrl:
    Value: !Ref TransfersDeadLetters
  StatementsQueueUrl:
    Value: !Ref StatementsQueue
  StatementsDeadLettersUrl:
    Value: !Ref StatementsDeadLetters
  OrdersQueueUrl:
    Value: !Ref OrdersQueue
  OrdersDeadLettersUrl:
    Value: !Ref OrdersDeadLetters
  IdempotencyTableName:
    Value: !Ref IdempotencyTable
  AccountsTableName:
    Value: !Ref AccountsTable
  TransfersTableName:
    Value: !Ref TransfersTable
  StatementsTableName:
    Value: !Ref StatementsTable
  OrdersTableName:
    Value: !Ref OrdersTable
  StockTableName:
    Value: !Ref StockTable
  LedgerTopicArn:
    Value: !Ref LedgerTopic
  AlarmTopicArn:
    Value: !Ref AlarmTopic
