"""A real PostgreSQL for local runs. Importing this package loads no driver and starts nothing."""
