"""`onceward dlq`: lists, shows, redrives and discards a deployed stack's dead letters.

It may use `cli.deployed`, `cli.common` and the layer's stored formats, but no other command.
"""
