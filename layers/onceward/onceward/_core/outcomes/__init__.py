"""How a task ends: acknowledging, failing, failure records and the report."""
