"""A batch from an SQS queue: its receives, their budget, and when each message comes back."""
