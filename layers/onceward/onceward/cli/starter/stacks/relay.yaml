AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: Onceward's relay, which sends what handlers publish once it has committed, and its alarms

# Globals do not reach a nested stack, so whatever the relay shares with the consumers is passed in.
Parameters:
  Table:
    Type: String
    Description: The idempotency table's name
  Stream:
    Type: String
    Description: The ARN of that table's stream
  Layer:
    Type: String
    Description: The ARN of the layer that holds Onceward
  Service:
    Type: String
    Description: The service's name in logs and metrics
  AlarmTopic:
    Type: String
    Description: The ARN of the topic that alarms notify
  Topics:
    Type: CommaDelimitedList
    Default: ""
    AllowedPattern: ^( *arn:.+)?$
    Description: The ARNs of the topics that handlers publish to, joined by commas
  Queues:
    Type: CommaDelimitedList
    Default: ""
    AllowedPattern: ^( *arn:.+)?$
    Description: The ARNs of the queues that handlers publish to, joined by commas
  Buses:
    Type: CommaDelimitedList
    Default: ""
    AllowedPattern: ^( *arn:.+)?$
    Description: The ARNs of the event buses that handlers publish to, joined by commas
  Layout:
    Type: String
    Default: ""
    Description: The consumers' IDEMPOTENCY_LAYOUT, if they have one
  Tracing:
    Type: String
    Default: "false"
    AllowedValues: ["true", "false"]
    Description: Have Lambda trace the relay with X-Ray

Conditions:
  HasTopics: !Not [!Equals [!Join ["", !Ref Topics], ""]]
  HasQueues: !Not [!Equals [!Join ["", !Ref Queues], ""]]
  HasBuses: !Not [!Equals [!Join ["", !Ref Buses], ""]]
  HasLayout: !Not [!Equals [!Ref Layout, ""]]
  IsTraced: !Equals [!Ref Tracing, "true"]

Resources:
  Function:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: ../functions/relay
      Handler: app.relay
      Runtime: python3.13  # this and the architecture must suit the layer
      Architectures: [arm64]
      Layers: [!Ref Layer]
      MemorySize: 1024
      Timeout: 30
      Tracing: !If [IsTraced, Active, PassThrough]
      Role: !GetAtt Role.Arn
      LoggingConfig: {LogGroup: !Ref Logs}
      Environment:
        Variables:
          AWS_ENDPOINT_URL: !Ref AWS::NoValue  # `sam local invoke` sets only what is declared
          IDEMPOTENCY_TABLE: !Ref Table
          IDEMPOTENCY_LAYOUT: !If [HasLayout, !Ref Layout, !Ref AWS::NoValue]
          ONCEWARD_PARTIAL_RESPONSES: "true"  # declares that the mapping has FunctionResponseTypes
          ONCEWARD_MAX_HOPS: "16"  # a longer chain of published messages is parked as a loop
          ONCEWARD_SCHEDULER_ROLE_ARN: !GetAtt SchedulerRole.Arn
          ONCEWARD_TRACING: !Ref Tracing
          POWERTOOLS_SERVICE_NAME: !Ref Service
      Events:
        Receipts:
          Type: DynamoDB
          Properties:
            Stream: !Ref Stream
            StartingPosition: TRIM_HORIZON  # a new mapping repeats messages, and misses none
            BatchSize: 100
            BisectBatchOnFunctionError: true
            FunctionResponseTypes: [ReportBatchItemFailures]
            FilterCriteria:
              Filters:
                - Pattern: '{"dynamodb": {"NewImage": {"outbox": {"S": [{"exists": true}]}}}}'

  Role:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: "sts:AssumeRole"}
      Policies:
        - PolicyName: relay
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action:
                  - dynamodb:DescribeStream
                  - dynamodb:GetRecords
                  - dynamodb:GetShardIterator
                Resource: !Ref Stream
              - Effect: Allow
                Action: dynamodb:ListStreams
                Resource: "*"  # this action takes no resource
              - Effect: Allow
                Action: dynamodb:PutItem  # to park what it cannot send, and to keep what is delayed
                Resource: !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${Table}
              - Effect: Allow
                Action: scheduler:CreateSchedule
                Resource: !Sub arn:${AWS::Partition}:scheduler:${AWS::Region}:${AWS::AccountId}:schedule/default/*
              - Effect: Allow
                Action: iam:PassRole
                Resource: !GetAtt SchedulerRole.Arn
                Condition:
                  StringEquals: {"iam:PassedToService": scheduler.amazonaws.com}
              # These are part of the role, so that the relay never runs without them.
              - !If
                - HasTopics
                - Effect: Allow
                  Action: sns:Publish
                  Resource: !Ref Topics
                - !Ref AWS::NoValue
              - !If
                - HasQueues
                - Effect: Allow
                  Action: sqs:SendMessage
                  Resource: !Ref Queues
                - !Ref AWS::NoValue
              - !If
                - HasBuses
                - Effect: Allow
                  Action: [events:PutEvents, events:DescribeEventBus]
                  Resource: !Ref Buses
                - !Ref AWS::NoValue
              - !If
                - IsTraced
                - Effect: Allow
                  Action: [xray:PutTraceSegments, xray:PutTelemetryRecords]
                  Resource: "*"  # these actions take no resource
                - !Ref AWS::NoValue
              - Effect: Allow
                Action:
                  - logs:CreateLogStream
                  - logs:PutLogEvents
                Resource: !GetAtt Logs.Arn

  # A schedule uses this role to hand a delayed message back to the relay, through the table.
  SchedulerRole:
    Type: AWS::IAM::Role
    DeletionPolicy: Retain  # schedules that are waiting need it, even after a rollback
    UpdateReplacePolicy: Retain
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: scheduler.amazonaws.com}
            Action: sts:AssumeRole
            Condition:
              StringEquals: {"aws:SourceAccount": !Ref AWS::AccountId}
      Policies:
        - PolicyName: scheduler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: dynamodb:UpdateItem
                Resource: !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${Table}
                Condition:
                  ForAllValues:StringLike: {"dynamodb:LeadingKeys": ["onceward:delayed#*"]}

  Logs:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: 30

  ErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The relay crashed, timed out or could not start.
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref Function}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

  LagAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The relay is over 5 minutes behind. Its stream keeps 24 hours.
      Namespace: AWS/Lambda
      MetricName: IteratorAge
      Dimensions: [{Name: FunctionName, Value: !Ref Function}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 300000
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

  ParkedAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The relay parked messages. Fix the destination, then `onceward outbox replay`.
      Namespace: Onceward
      MetricName: Parked
      Dimensions: [{Name: FunctionName, Value: !Ref Function}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

  LoopAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Handlers are publishing in a loop. The relay has parked its messages.
      Namespace: Onceward
      MetricName: Looped
      Dimensions: [{Name: FunctionName, Value: !Ref Function}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

  UnsentAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The relay keeps meeting messages that it can neither send nor park.
      Namespace: Onceward
      MetricName: Unsent
      Dimensions: [{Name: FunctionName, Value: !Ref Function}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

  # Scheduler counts by group, so this also notices the schedules of other applications.
  SchedulesDroppedAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A schedule failed, so a delayed message may be overdue. Run `onceward outbox replay`.
      Namespace: AWS/Scheduler
      MetricName: InvocationDroppedCount
      Dimensions: [{Name: ScheduleGroup, Value: default}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

Outputs:
  FunctionName:
    Value: !Ref Function
