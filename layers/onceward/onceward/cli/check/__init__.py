"""`onceward check`: finds template settings that break the guarantee without any error.

To add a rule, write a function in `rules.py` and name it in a table at the end of that file.
This package may use `cli.common` and the template evaluator in `local.template`. It never calls
AWS and never runs the user's code.
"""
