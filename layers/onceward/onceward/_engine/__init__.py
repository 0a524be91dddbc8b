"""One invocation: it takes each message of a batch from its receive to its outcome.

Start with `states` for a message's life, and `loop` for what drives it. It may use every other
private package, and only `consumer.py` uses it.

All of the engine's state belongs to the thread that Lambda called. A handler on another thread
talks to it through `running/asks.py`.
"""
