"""Refuses a deploy that would lose sight of the receipts that earlier code has stored."""
