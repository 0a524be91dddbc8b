"""Talking to AWS: clients, deadlines, resending, the consumer's own queue, logs and metrics.

It may use `_data` and the public errors. It knows nothing of receipts or handlers.
"""
