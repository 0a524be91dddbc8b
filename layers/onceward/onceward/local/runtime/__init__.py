"""Lambda for a local stack: polls queues and streams, and runs functions.

It may use `local.services`, `local.template` and the small modules at the top of `local`.
A function's child process loads `worker`, which must not import moto or it would start slowly.
"""
