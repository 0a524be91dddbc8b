"""A ledger on PostgreSQL, whose consumers and servers get killed, and an audit afterwards."""
