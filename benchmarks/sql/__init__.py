"""Onceward on PostgreSQL beside its peers, against a real server."""
