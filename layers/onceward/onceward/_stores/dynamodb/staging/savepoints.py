"""What rolling a savepoint back does to a run's draft."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from onceward._core.boundary.gate import Gate
from onceward._core.boundary.scopes import Block, Scopes, innermost_open
from onceward._stores.dynamodb.algebra.items import Item, Table
from onceward._stores.dynamodb.algebra.plans import Write
from onceward._stores.dynamodb.staging.draft import Draft
from onceward.errors import ConditionFailed, InvalidEffect, UsageError


class _Step(NamedTuple):
    block: Block
    before: Write | None  # what was staged for the item until then
    method: Callable[..., None] | None  # None if the step only learnt something about the item
    args: tuple[Any, ...] = ()

    @property
    def writes(self) -> bool:
        return self.method not in (None, Draft.require)


class Savepoints(Scopes):
    def __init__(self, draft: Draft, gate: Gate) -> None:
        super().__init__(gate)
        self._draft = draft
        # While any savepoint is open, each item's steps since the first one was opened.
        self._steps: dict[Item, list[_Step]] = {}
        self.declined: set[Item] = set()

    @property
    def has_effects(self) -> bool:
        return bool(self.outbox or self._draft.writes())

    def stage(self, method: Callable[..., None], item: Item, *args: Any) -> None:
        """`method(draft, item, *args)`. A rollback may call it again, with the same arguments."""
        block, draft = self.here(), self._draft
        if block.dropped:
            return
        before = draft.write_to(item) if self._open else None
        try:
            method(draft, item, *args)
        except ConditionFailed as error:
            self.declined.add(error.target)
            self._note_decline(innermost_open(block), error)
            self.looked_at(item)
            raise
        if self._open:
            self._steps.setdefault(item, []).append(_Step(block, before, method, args))
        if method is not Draft.require:
            self._note_effect(innermost_open(block))

    def looked_at(self, subject: Item | Table) -> None:
        if (block := self.here()).dropped:
            return
        if isinstance(subject, Table):
            items = [item for item in self._steps if item.table.name == subject.name]
        else:
            items = [item for item in self._steps if item == subject]
        for item in items:
            self._steps[item].append(_Step(block, None, None))

    def _close(self, block: Block, outer: Block) -> None:
        super()._close(block, outer)
        if not self._open:
            self._steps = {}

    def _roll_back(self, gone: Block) -> None:
        """The guards stay, because the handler goes on from what it learnt in the block."""
        super()._roll_back(gone)
        draft = self._draft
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
