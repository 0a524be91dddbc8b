"""One run of a handler: what it reads, what it stages and the calls it makes, up to its plan.

`transaction.py` is the face that handlers see of this package. It may use `_dynamodb`, `_aws` and
`_data`. It does not know of other messages: what it needs from them, it asks the engine for.
"""
