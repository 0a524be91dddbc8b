"""The records that we keep in any store. Their forms must open in every later release."""
