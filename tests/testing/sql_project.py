"""A small project on PostgreSQL, for the tests of the kit and of the local commands."""

# Nothing can listen here, so a connection that is not turned away from it fails.
ELSEWHERE = "postgresql://ann:s3cret@/production?host=/dev/null"

SCHEMA = """
CREATE TABLE accounts (id text PRIMARY KEY, cents bigint NOT NULL DEFAULT 0 CHECK (cents >= 0));
CREATE TABLE entries (id serial PRIMARY KEY, account text REFERENCES accounts, cents bigint);
CREATE TABLE notes (entry int REFERENCES entries, facts jsonb, until timestamp DEFAULT 'infinity');
"""
APP = """
import os
from onceward import Consumer
from onceward.postgres import Postgres

consumer = Consumer("ledger", store=Postgres(os.environ["DATABASE_URL"], isolation="serializable"))

@consumer.handler(key="id")
def post(message: dict, tx):
    tx.stage("UPDATE accounts SET cents = cents + %(n)s WHERE id = %(to)s", message, rows=1)

def handler(event, context):
    return consumer(event, context)
"""
TEMPLATE = """
Transform: AWS::Serverless-2016-10-31
Parameters:
  DatabaseUrl: {Type: String}
Resources:
  Dead: {Type: AWS::SQS::Queue}
  Ledger:
    Type: AWS::SQS::Queue
    Properties:
      RedrivePolicy: {deadLetterTargetArn: !GetAtt Dead.Arn, maxReceiveCount: 2}
  LedgerFunction:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: ledger
      Handler: app.handler
      Runtime: python3.13
      Timeout: 30
      MemorySize: 512
      Environment:
        Variables: {ONCEWARD_STORE: postgres, DATABASE_URL: !Ref DatabaseUrl}
      Events:
        Work:
          Type: SQS
          Properties:
            Queue: !GetAtt Ledger.Arn
            FunctionResponseTypes: [ReportBatchItemFailures]
"""


def write(folder, app=APP, template=TEMPLATE):
    (folder / "ledger").mkdir()
    (folder / "ledger/app.py").write_text(app)
    (folder / "schema.sql").write_text(SCHEMA)
    (folder / "template.yaml").write_text(template)
    return folder


def deposit(name="d1", n=5, to="ann"):
    return {"id": name, "to": to, "n": n}
