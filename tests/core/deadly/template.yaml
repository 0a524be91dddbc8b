Transform: AWS::Serverless-2016-10-31
Parameters:
  Timeout: {Type: Number, Default: 30}
Resources:
  Receipts:
    Type: AWS::Serverless::SimpleTable
  Items:
    Type: AWS::Serverless::SimpleTable
    Properties:
      PrimaryKey: {Name: pk, Type: String}
  DeadLetters:
    Type: AWS::SQS::Queue
  Jobs:
    Type: AWS::SQS::Queue
    Properties:
      VisibilityTimeout: 180
      RedrivePolicy: {deadLetterTargetArn: !GetAtt DeadLetters.Arn, maxReceiveCount: 5}
  Deadly:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: .
      Handler: app.consumer
      Runtime: python3.13
      Timeout: !Ref Timeout
      MemorySize: 256
      Environment:
        Variables:
          IDEMPOTENCY_TABLE: !Ref Receipts
          ONCEWARD_PARTIAL_RESPONSES: "true"
          ITEMS_TABLE: !Ref Items
      Events:
        Jobs:
          Type: SQS
          Properties:
            Queue: !GetAtt Jobs.Arn
            FunctionResponseTypes: [ReportBatchItemFailures]
