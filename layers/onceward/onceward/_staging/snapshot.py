"""An item as a handler sees it: a dict that reports what the handler looks at.

The commit is guarded only by what was reported, so every way to read a dict must report. Python's
own C code calls the methods of a subclass that overrides `__iter__`. Other C code can read a dict
without them, and each known way to do that counts as a look at the whole item.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from decimal import Decimal
from types import FrameType
from typing import Any

from boto3.dynamodb.types import Binary

from onceward._data.values import Attributes

Look = Callable[[Iterable[str] | None], None]  # given None, at everything

_FIXED = {str, Decimal, bool, type(None)}  # a handler cannot change these, so they need no copy
# These read a dict and leave no sign of it. So does Pydantic when a schema tells it to expect one.
_SILENT_MODULES = frozenset({"orjson", "msgspec", "ujson", "rapidjson", "ormsgpack", "cbor2"})
_SILENT_NAMES = _SILENT_MODULES | {"dump_json", "dump_python", "model_construct"}
_CALLS_THE_HANDLER = "onceward._engine.running.runner"  # no code above it ever gets an item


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
        for each in (self, *args):
            if type(each) is Snapshot:
                each._look(None)
        return method(self, *args)

    return read


def _reads_one(name: str) -> Any:
    method = getattr(dict, name)

    def read(self: Snapshot, key: Any, /, *args: Any) -> Any:
        if key not in self._known and isinstance(key, str) and key:
            self._look((str.__str__(key),))
            self._known.add(key)
        return method(self, key, *args)

    return read


class Snapshot(dict[str, Any]):
    """Changing it changes only this copy. A copy of it is a plain dict."""

    __slots__ = ("_known", "_look")

    def __new__(cls, item: Any = (), look: Look | None = None) -> Any:
        # Code such as dataclasses.asdict builds a new mapping with type(mapping)(pairs).
        return dict(item) if look is None else super().__new__(cls)

    def __init__(self, item: Attributes, look: Look) -> None:
        super().__init__(copied(item))
        self._look = look
        self._known: set[str] = set()  # already reported, or set by the handler itself
        if _may_be_read_silently():
            look(None)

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

    def __setitem__(self, name: str, value: Any) -> None:
        self._known.add(name)
        super().__setitem__(name, value)

    def __bool__(self) -> bool:
        return super().__len__() > 0  # `if item:` asks whether it exists, which is always guarded

    def __reduce_ex__(self, protocol: Any) -> tuple[type[Attributes], tuple[Attributes]]:
        return dict, (self.copy(),)

    def __getattr__(self, name: str) -> Any:
        if name == "__pydantic_serializer__":  # Pydantic asks for this, then reads it all in C
            self._look(None)
        raise AttributeError(f"'dict' object has no attribute {name!r}", name=name)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Snapshot]:
        # Pydantic asks for this before it fills a dataclass in C. A plain isinstance() asks too.
        caller = sys._getframe(1).f_code
        if caller.co_name != "__instancecheck__" and "isinstance" not in caller.co_names:
            self._look(None)
        return Snapshot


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


def _may_be_read_silently() -> bool:
    if not sys.modules.keys().isdisjoint(_SILENT_MODULES):
        return True
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != _CALLS_THE_HANDLER:
        if not _SILENT_NAMES.isdisjoint(frame.f_code.co_names):
            return True
        frame = frame.f_back
    return False
