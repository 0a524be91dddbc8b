"""A change to a list or a set that needs no knowledge of what it holds."""

from __future__ import annotations

from typing import Any, NamedTuple

from onceward._stores.dynamodb.algebra import paths
from onceward._stores.dynamodb.algebra.values import ABSENT


class Edit(NamedTuple):
    appended: tuple[Any, ...] = ()
    added: frozenset[Any] = frozenset()
    removed: frozenset[Any] = frozenset()

    def apply(self, old: Any) -> Any:
        # An edit to a value of another kind fails its guard, so any result will do for that.
        if self.appended:
            return [*(old if isinstance(old, list) else ()), *self.appended]
        members = (old if isinstance(old, set) else set()) - self.removed | self.added
        return members or (ABSENT if isinstance(old, set) else old)  # DynamoDB has no empty set

    def then(self, later: Edit) -> Edit:
        return Edit(
            self.appended + later.appended,
            self.added - later.removed | later.added,
            self.removed - later.added | later.removed,
        )

    @property
    def leaves(self) -> paths.Kinds:
        """The kinds of value that the attribute can have afterwards."""
        if self.appended:
            return frozenset({"L"})
        if self.added:
            return frozenset({paths.kind_of(self.added)})
        return paths.MISSING | {paths.kind_of(self.removed)}

    def is_one_clause(self, name: paths.Name) -> bool:
        """An update names an attribute once. ADD and DELETE are documented for the top level."""
        if self.appended:
            return not (self.added or self.removed)
        one_kind = len(set(map(type, self.added or self.removed))) == 1
        return isinstance(name, str) and one_kind and not (self.added and self.removed)
