"""Values, conditions, plans and the reasons for failures, as plain data with no I/O.

It may use the public errors, and nothing that talks to AWS.
"""
