"""`onceward invoke`, `run` and `serve`: the commands that start a local stack.

They may use `onceward.local` and `cli.common`, but not `cli.deployed` or another command.
"""
