"""The ledger and the relay in processes that get killed, and an audit afterwards."""
