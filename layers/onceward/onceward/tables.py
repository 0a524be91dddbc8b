"""Names for tables and their items."""

from onceward._stores.dynamodb.algebra.items import Item, Table

__all__ = ["Item", "Table"]
