"""Names for tables and their items."""

from onceward._data.items import Item, Table

__all__ = ["Item", "Table"]
