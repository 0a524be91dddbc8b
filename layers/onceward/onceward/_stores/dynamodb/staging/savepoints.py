"""Which savepoint each use of `tx` belongs to, and what rolling one back takes away.

A savepoint covers the code that entered it and every task begun inside it. A context variable says
which that is, because a task starts with a copy of the context that created it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, Token
from typing import Any, NamedTuple

from onceward._core.endings import Gate, Scope, scope_here
from onceward._stores.dynamodb.algebra.items import Item, Table
from onceward._stores.dynamodb.algebra.plans import Write
from onceward._stores.dynamodb.staging.draft import Draft
from onceward.errors import ConditionFailed, InvalidEffect, UsageError

_opener: ContextVar[None] = ContextVar("opener")
# The tasks that know of a ConditionFailed: the one that got it, and those that it began afterwards.
_knows_of: ContextVar[frozenset[object]] = ContextVar("knows_of", default=frozenset())


class _Block(Scope):
    """The whole run, or one savepoint."""

    def __init__(self, gate: Gate, outer: _Block | None) -> None:
        super().__init__(gate, outer)
        self.parent = outer
        self.is_open = True
        self.has_effects = False
        self.decline: object = None  # stands for the first ConditionFailed that was raised in it
        self.unclear: ConditionFailed | bool = False  # whether its effects should commit
        self.token: Token[None] | None = None

    def is_within(self, other: _Block) -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))

    def was_opened_here(self) -> bool:
        """Only the context that made a token can use it, and every task has its own context."""
        try:
            _opener.reset(self.token)  # type: ignore[arg-type]
        except (ValueError, RuntimeError, TypeError):
            return False
        self.token = _opener.set(None)
        return True


class _Step(NamedTuple):
    block: _Block
    before: Write | None  # what was staged for the item until then
    method: Callable[..., None] | None  # None if the step only learnt something about the item
    args: tuple[Any, ...] = ()

    @property
    def writes(self) -> bool:
        return self.method not in (None, Draft.require)


class Savepoints:
    """Hold the draft's lock while using it."""

    def __init__(self, draft: Draft, gate: Gate) -> None:
        self._draft, self._gate = draft, gate
        self._run = _Block(gate, None)
        self._open = 0
        self._any_savepoint = self._any_stranger = False
        # While any savepoint is open, each item's steps since the first one was opened.
        self._steps: dict[Item, list[_Step]] = {}
        self._published: dict[int, _Block] = {}  # inside a savepoint, by the message's `id()`
        self.declined: set[Item] = set()

    def begin(self) -> None:
        """Call this in the context in which the handler is about to run."""
        scope_here.set(self._run)
        self._run.token = _opener.set(None)

    def end(self) -> None:
        """Let go of that context, in which the handler may have left `tx`."""
        self._run.token = None

    def is_handlers_own_task(self) -> bool:
        return self._run.was_opened_here()

    def here(self) -> _Block:
        block = scope_here.get()
        if not isinstance(block, _Block) or block.gate is not self._gate:
            self._any_stranger, block = True, self._run
        if self._any_stranger and self._any_savepoint:
            self._gate.misuse(
                "the handler has a savepoint, and uses tx from a thread or task that does not "
                "carry its context, so nothing says which savepoint that belongs to: write "
                "pool.submit(copy_context().run, f, x), with copy_context from contextvars"
            )
        return block

    def stage(self, method: Callable[..., None], item: Item, *args: Any) -> None:
        """`method(draft, item, *args)`. A rollback may call it again, with the same arguments."""
        block, draft = self.here(), self._draft
        if block.dropped:
            return
        before = draft.write_to(item) if self._open else None
        try:
            method(draft, item, *args)
        except ConditionFailed as error:
            self._note_decline(_innermost_open(block), error)
            self.looked_at(item)
            raise
        if self._open:
            self._steps.setdefault(item, []).append(_Step(block, before, method, args))
        if method is not Draft.require:
            self._note_effect(_innermost_open(block))

    def publish(self, encoded: str) -> None:
        if not (block := self.here()).dropped:
            self._draft.outbox.append(encoded)
            if self._open:
                self._published[id(encoded)] = block
            self._note_effect(_innermost_open(block))

    def looked_at(self, subject: Item | Table) -> None:
        if (block := self.here()).dropped:
            return
        if isinstance(subject, Table):
            items = [item for item in self._steps if item.table.name == subject.name]
        else:
            items = [item for item in self._steps if item == subject]
        for item in items:
            self._steps[item].append(_Step(block, None, None))

    def _note_decline(self, block: _Block, error: ConditionFailed) -> None:
        self.declined.add(error.target)
        block.decline = block.decline or object()
        _knows_of.set(_knows_of.get() | {block.decline})
        if block.has_effects:
            block.unclear = error

    def _note_effect(self, block: _Block) -> None:
        block.has_effects = True
        # `gather` leaves the other tasks running when one fails. What they stage afterwards is as
        # doubtful as if they had been quicker, and had staged it before.
        if block.decline and not block.unclear and not block.was_opened_here():
            block.unclear = self._any_stranger or block.decline not in _knows_of.get()

    def require_clear(self) -> None:
        """The handler has returned, so any ConditionFailed was caught."""
        if unclear := self._run.unclear:
            raise UsageError(
                "ConditionFailed was caught while other effects were staged, so it is unclear "
                "whether they should commit: put what belongs together in `with tx.savepoint():` "
                "inside the `try`. Tasks that fail one by one need a savepoint each, and a pool's "
                "jobs need pool.submit(copy_context().run, f, x)"
            ).with_traceback(getattr(unclear, "__traceback__", None))

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        with self._draft.lock:
            self._gate.check()
            self._any_savepoint = True
            outer = self.here()
            block = _Block(self._gate, outer)
            self._open += 1
        scope_here.set(block)
        block.token = _opener.set(None)
        try:
            yield
        except BaseException:
            with self._draft.lock:
                block.rolled_back = self._gate.any_rollback = True
                if not (self._gate.returned or self._gate.ending):
                    self._roll_back(block)
            raise
        finally:
            scope_here.set(outer)
            with self._draft.lock:
                self._close(block, _innermost_open(outer))

    def _close(self, block: _Block, outer: _Block) -> None:
        block.is_open, block.token = False, None
        self._open -= 1
        if not self._open:
            self._steps, self._published = {}, {}
        if not block.dropped:
            outer.unclear = outer.unclear or block.unclear
            if block.has_effects:
                self._note_effect(outer)
        block.unclear = False  # its traceback holds `tx`, and tasks may outlive the block

    def _roll_back(self, gone: _Block) -> None:
        """The guards stay, because the handler goes on from what it learnt in the block."""
        draft, published = self._draft, self._published
        if dropped := {key for key, block in published.items() if block.dropped}:
            draft.outbox[:] = [each for each in draft.outbox if id(each) not in dropped]
            self._published = {key: block for key, block in published.items() if key not in dropped}
        for item, steps in self._steps.items():
            # Steps outside the savepoint can come between those inside it, from other tasks.
            writes = (n for n, step in enumerate(steps) if step.writes and step.block.dropped)
            if (first := next(writes, None)) is None:
                continue
            draft.restore(item, steps[first].before)
            # What a block has learnt outlasts it, so its looks stay for a later rollback to judge.
            others = [step for step in steps[first:] if not (step.method and step.block.dropped)]
            del steps[first:]
            for step in others:
                steps.append(step._replace(before=draft.write_to(item)))
                if not step.block.is_within(gone):
                    self._redo(item, step)

    def _redo(self, item: Item, step: _Step) -> None:
        with suppress(ConditionFailed, InvalidEffect, UsageError):
            if step.method is not None:
                step.method(self._draft, item, *step.args)
                return
        self._gate.misuse(
            "a savepoint was rolled back after a task outside it had relied on what it staged: "
            "do not await inside a savepoint while other tasks use the same items"
        )


def _innermost_open(block: _Block) -> _Block:
    """A task can outlive the savepoint that it was begun in, and is then in the one around it."""
    while not block.is_open and block.parent is not None:
        block = block.parent
    return block
