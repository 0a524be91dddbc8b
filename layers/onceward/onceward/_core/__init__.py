"""What every store and source shares: it takes each message from its delivery to its outcome.

Start with `tasks` for a message's life and `loop` for what drives it. `store` and `source` say what
the core needs from a database and from a queue, and it knows no more of either than that.

All of the core's state belongs to the thread that Lambda called. A handler on another thread talks
to it through `running/asks.py`.
"""
