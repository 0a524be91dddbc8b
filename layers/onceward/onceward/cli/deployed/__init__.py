"""What the commands for a deployed stack share: finding it, reading its table, and sending.

It may use `cli.common`, the layer, and `local.names` to match the names that people type.
"""
