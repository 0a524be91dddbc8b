"""The engine's decisions about time, order and who waits for whom.

Nothing here makes a request. It may use the engine's states, and plain data.
"""
