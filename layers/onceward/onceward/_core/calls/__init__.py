"""`tx.call`: effects outside the store, which cannot be rolled back."""
