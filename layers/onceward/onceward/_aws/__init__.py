"""Talking to AWS: clients, error codes, logs and metrics. It knows nothing of messages."""
