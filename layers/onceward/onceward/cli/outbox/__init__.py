"""`onceward outbox replay`: sends a deployed stack's published messages again.

It may use `cli.deployed`, `cli.common` and the layer's `_outbox`, but no other command.
"""
