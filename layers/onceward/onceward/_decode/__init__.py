"""From an SQS record to keyed, validated messages: envelopes, records, routing and keys.

It may use `_data` and the outbox's names for attributes. It makes no request.
"""
