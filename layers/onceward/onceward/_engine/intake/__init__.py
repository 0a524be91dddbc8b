"""From a batch's messages to tasks in the window: the deploy check, fetching, decoding, keys.

It may use `running` to time the user's validators, and `outcomes` to finish a duplicate.
"""
