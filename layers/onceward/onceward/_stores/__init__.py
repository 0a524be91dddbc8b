"""The databases that effects and receipts commit to. `_core/store.py` says what each must do."""
