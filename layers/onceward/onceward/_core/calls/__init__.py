"""`tx.call`: effects outside the store, which cannot be rolled back.

Start with `life`, which has every state of one call. `calls` decides which calls a run's outcome
rests on, and `ledger` reads and writes their records, whose form is in `stored/call_records.py`.
"""
