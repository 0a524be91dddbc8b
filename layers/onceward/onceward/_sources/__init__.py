"""Where messages come from. `_core/source.py` says what each must do."""
