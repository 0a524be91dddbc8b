"""Turns what users hold into plain data and exact JSON. It makes no request."""
