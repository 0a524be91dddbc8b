"""`onceward receipt`: finds the receipt for a key in a deployed stack.

It may use `cli.deployed`, `cli.common` and the layer's stored formats, but no other command.
"""
