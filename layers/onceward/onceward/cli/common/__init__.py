"""What all commands share: options, message files and printing.

It uses nothing else of Onceward, and stays quick to import because `--help` loads it.
"""
