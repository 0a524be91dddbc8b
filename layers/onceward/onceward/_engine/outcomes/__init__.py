"""How a task ends: acknowledging, confirming a failure, failure records, and the report.

It may use `policy` and the window. It never runs a handler.
"""
