"""DynamoDB, SQS, SNS and EventBridge for a local stack, served by moto.

It creates a blueprint's resources and answers every AWS request. It may use `local.template` and
the small modules at the top of `local`, but not the runtime.
"""
