"""An item as a handler sees it.

Every attribute that it has is guarded before the handler gets it, because native code can read a
dict without calling any of its methods. The methods report what that leaves out: a look for an
attribute that is absent, and a use that depends on there being no other attribute.
"""

from __future__ import annotations

from collections.abc import Callable
from decimal import Decimal
from typing import Any

from boto3.dynamodb.types import Binary

from onceward._stores.dynamodb.algebra.values import Attributes

Look = Callable[[str | None], None]  # given None, at everything

_FIXED = {str, Decimal, bool, type(None)}  # a handler cannot change these, so they need no copy


class Bytes(bytes, Binary):  # type: ignore[misc]
    """Real bytes, as models and codecs require, that also pass for boto3's Binary."""

    def __init__(self, _: bytes) -> None:
        pass

    @property
    def value(self) -> bytes:
        return self[:]

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (self[:],)


def _reads_all(name: str) -> Any:
    method = getattr(dict, name)

    def read(self: Snapshot, *args: Any) -> Any:
        result = method(self, *args)
        for each in (self, *args):
            if type(each) is Snapshot and result is not NotImplemented:  # as for `item != None`
                each._look(None)
        return result

    return read


def _reads_one(name: str) -> Any:
    method = getattr(dict, name)

    def read(self: Snapshot, key: Any, /, *args: Any) -> Any:
        if not dict.__contains__(self, key) and isinstance(key, str) and key:
            self._look(str.__str__(key))
        return method(self, key, *args)

    return read


class Snapshot(dict[str, Any]):
    """Changing it changes only this copy. A copy of it is a plain dict."""

    __slots__ = ("_look",)

    def __new__(cls, item: Any = (), look: Look | None = None) -> Any:
        # Code such as dataclasses.asdict builds a new mapping with type(mapping)(pairs).
        return dict(item) if look is None else super().__new__(cls)

    def __init__(self, item: Attributes, look: Look) -> None:
        super().__init__(copied(item))
        self._look = look

    __getitem__ = _reads_one("__getitem__")
    __delitem__ = _reads_one("__delitem__")  # whether it raises depends on the item
    __contains__ = _reads_one("__contains__")
    get = _reads_one("get")
    pop = _reads_one("pop")
    setdefault = _reads_one("setdefault")

    __iter__ = _reads_all("__iter__")
    __reversed__ = _reads_all("__reversed__")
    __len__ = _reads_all("__len__")
    __repr__ = _reads_all("__repr__")
    __eq__ = _reads_all("__eq__")
    __ne__ = _reads_all("__ne__")
    __or__ = _reads_all("__or__")
    __ror__ = _reads_all("__ror__")
    keys = _reads_all("keys")
    values = _reads_all("values")
    items = _reads_all("items")
    copy = _reads_all("copy")
    popitem = _reads_all("popitem")

    def __bool__(self) -> bool:
        return super().__len__() > 0  # `if item:` asks whether it exists, which is always guarded

    def __reduce_ex__(self, protocol: Any) -> tuple[type[Attributes], tuple[Attributes]]:
        return dict, (self.copy(),)

    def __getattr__(self, name: str) -> Any:
        if name == "__pydantic_serializer__":  # Pydantic asks for this, then reads it all in C
            self._look(None)
        raise AttributeError(f"'dict' object has no attribute {name!r}", name=name)


def copied(value: Any) -> Any:
    """A stored value as a handler gets it."""
    kind = type(value)
    if kind is dict:
        return {
            n: member if type(member) in _FIXED else copied(member) for n, member in value.items()
        }
    if kind is list or kind is set:
        return kind(map(copied, value))
    return Bytes(value.value) if kind is Binary else value
