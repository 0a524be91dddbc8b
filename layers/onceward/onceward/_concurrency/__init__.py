"""Threads, the event loop, and jobs that end by a deadline. It knows nothing of messages."""
