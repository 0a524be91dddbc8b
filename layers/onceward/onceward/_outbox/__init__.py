"""Published messages: how they are stored in a receipt, sent, and parked if they cannot be sent.

It may use `_dynamodb`, `_aws` and `_data`. The relay imports everything here but `publishing`,
so those modules must not import Pydantic or Powertools' idempotency, which are slow to load.
"""
