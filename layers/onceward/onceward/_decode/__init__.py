"""From an SQS record to keyed, validated messages: envelopes, routing, keys and fingerprints.

It may use `_data` and the outbox's names for attributes. It makes no request.
"""
