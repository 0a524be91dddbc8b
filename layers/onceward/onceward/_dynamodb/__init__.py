"""Everything that knows DynamoDB's API: reads, transactions, and the records that we store.

Its wire format never leaves this package. It may use `_aws` and `_data`. It knows nothing of
queues, handlers or retry policy: it reports what DynamoDB said, and `_engine` decides.
"""

from onceward._aws import sdk
from onceward._dynamodb import passthrough

sdk.set_up["dynamodb"] = passthrough.install
