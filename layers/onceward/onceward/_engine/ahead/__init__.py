"""Work that is done before its turn, so that DynamoDB and the handlers are busy at the same time.

All of it only affects speed. The committer and the guards decide what is safe.
"""
