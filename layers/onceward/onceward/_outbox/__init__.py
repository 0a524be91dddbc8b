"""Published messages: how they are stored in a receipt, delayed, sent, and parked.

It may use `_dynamodb`, `_aws` and `_data`. The relay imports everything here but `publishing`,
so those modules must not import Pydantic or Powertools' idempotency, which are slow to load.
"""
