"""What all commands share: options, message files and printing.

`--help` loads it, so it must stay quick to import: no boto3, Pydantic or local stack.
"""
