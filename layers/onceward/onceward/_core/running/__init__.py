"""Runs handlers: which start, on which thread, and for how long. It never commits."""
