"""An item as a handler sees it. It notes what the handler looks at."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, MutableMapping
from copy import deepcopy
from typing import Any

from onceward._data.values import Attributes


class Snapshot(MutableMapping[str, Any]):
    """Not a dict, since C code reads a dict without calling its methods.

    Changing it changes only this copy.
    """

    def __init__(self, item: Attributes, look: Callable[[Iterable[str] | None], None]) -> None:
        self._item = dict(item)
        self._look = look  # given None, at everything
        self._own: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        if name not in self._own:
            if isinstance(name, str) and name:
                self._look((name,))
            if isinstance(self._item.get(name), list | dict | set):
                self._item[name] = deepcopy(self._item[name])
            self._own.add(name)
        return self._item[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._own.add(name)
        self._item[name] = value

    def __delitem__(self, name: str) -> None:
        self[name]  # whether this raises depends on the item
        del self._item[name]

    def __iter__(self) -> Iterator[str]:
        self._look(None)
        return iter(self._item)

    def __len__(self) -> int:
        self._look(None)
        return len(self._item)

    def __bool__(self) -> bool:
        return True  # `if item:` asks whether it exists, and need not guard every attribute

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[type[Attributes], tuple[Attributes]]:
        return dict, (dict(self),)

    def copy(self) -> Attributes:
        return dict(self)

    def __or__(self, other: Attributes) -> Attributes:
        return {**self, **other}
