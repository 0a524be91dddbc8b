"""Runs handlers: which start, on which thread, for how long, and what they may ask for.

It may use `outcomes`, `policy` and the window. It never commits.
"""
