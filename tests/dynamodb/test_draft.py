"""A plan is right on every item that its guard admits. A plain dict is the judge."""

import contextlib
import itertools
import random
from decimal import Decimal
from types import SimpleNamespace

import pytest
from boto3.dynamodb.conditions import Attr
from pydantic import BaseModel

from onceward import ConditionFailed, InvalidEffect, Transaction, UsageError
from onceward._core.boundary.gate import Gate
from onceward._core.transaction import Makings
from onceward._stores.dynamodb.algebra.plans import NO_GUARD, Change, Guard, Plan, Range, Write
from onceward._stores.dynamodb.algebra.values import ABSENT
from onceward._stores.dynamodb.api.cache import ItemCache
from onceward._stores.dynamodb.staging.draft import Draft
from onceward._stores.dynamodb.staging.forecast import Forecast
from onceward._stores.dynamodb.staging.savepoints import Savepoints
from onceward.errors import Interrupt
from tests.support import items

A = items["a"]
NUMBERS = [ABSENT, *map(Decimal, range(4))]
STATES = [None] + [
    {name: value for name, value in {"pk": "a", "n": n, "m": m}.items() if value is not ABSENT}
    for n, m in itertools.product(NUMBERS, NUMBERS[:3])
]


class Narrow(BaseModel):
    n: int


class Viewing(Forecast):
    """One item, which may be known already, and may have another message's write staged."""

    def __init__(self, state, known=True, mate=None):
        super().__init__(ItemCache(), SimpleNamespace(admit=lambda *_: None))
        self.records = A.table
        self.state, self.reads = state, 0
        if known:
            self._cache.learn(A, state)
        self.stage(Plan({A: Change(write=mate)}))

    def read(self, item):
        self.reads += 1
        self._cache.learn(item, self.state)
        return self.peek(item)

    def admits(self, plan):
        return self.contradiction(plan) is None


class Plain:
    """The same operations, done at once."""

    def __init__(self, state):
        self.state = state

    def require(self, holds):
        if not holds:
            raise ConditionFailed("", A, self.get(A))

    def get(self, item):
        return self.state and dict(self.state)

    def exists(self, item):
        return self.state is not None

    def put(self, item, attributes, if_absent=False):
        self.require(not (if_absent and self.state))
        self.state = {"pk": "a", **attributes}

    def update(self, item, attributes=(), remove=(), create=False):
        self.require(create or self.state)
        merged = {"pk": "a"} | (self.state or {}) | dict(attributes)
        self.state = {name: value for name, value in merged.items() if name not in remove}

    def delete(self, item):
        self.state = None

    def check(self, item, condition):
        attribute, value = condition.get_expression()["values"]
        self.require((self.state or {}).get(attribute.name) == value)

    def add(self, item, name, delta, floor=-99, ceiling=99, create=False):
        total = (self.state or {}).get(name, 0) + delta
        self.require(floor <= total <= ceiling)
        self.update(item, {name: total}, create=create)

    @contextlib.contextmanager
    def savepoint(self):
        before = self.state
        try:
            yield
        except Exception:
            self.state = before
            raise


def look(item, name):
    return item and (dict(item) if name == "all" else item.get(name))


def step(rng):
    name, value, flag = rng.choice("nm"), rng.randrange(3), rng.random() < 0.5
    part = rng.choice(["n", "m", "all"])
    bounds = rng.choice([{}, {"floor": 1}, {"ceiling": 2}])
    return rng.choice(
        [
            lambda tx: look(tx.get(A), part),
            lambda tx: tx.get(A) is None,
            lambda tx: tx.exists(A),
            lambda tx: tx.put(A, {name: value}, if_absent=flag),
            lambda tx: tx.update(A, {name: value}, create=flag),
            lambda tx: tx.update(A, remove=[name], create=flag),
            lambda tx: tx.delete(A),
            lambda tx: tx.check(A, Attr(name).eq(value)),
            lambda tx: tx.add(A, name, value - 1, create=flag, **bounds),
            lambda tx: tx.add(A, name, value - 1, create=flag, **bounds),
        ]
    )


def program(rng):
    def block():
        return [step(rng) for _ in range(rng.randint(1, 3))]

    blocks = [(block(), rng.random() < 0.2, rng.choice(["n", "m", "all", "pk"])) for _ in "12"]

    def run(tx):
        seen = []
        for steps, undone, part in blocks:
            try:
                with tx.savepoint():
                    for each in steps:
                        seen.append(each(tx))
                    if undone:
                        raise KeyError
            except ConditionFailed as failure:
                seen.append(("declined", look(failure.item, part)))
            except KeyError:
                pass
        return seen

    return run


def draft_of(view, steps):
    gate = Gate()
    draft = Draft(view, gate, view)
    return draft, steps(transaction(draft, gate))


def transaction(draft, gate):
    savepoints = Savepoints(draft, gate)
    savepoints.begin()
    return Transaction(Makings(gate, savepoints, None, None), draft, savepoints)


def test_a_plan_is_right_on_every_item_that_it_admits():
    rng = random.Random(1)
    mates = [None, None, Write({"m": Decimal(1)}), Write(deltas={"n": Decimal(1)})]
    refused = 0
    for case in range(6000):
        run, mate = program(rng), rng.choice(mates)
        view = Viewing(rng.choice(STATES), rng.random() < 0.4, mate)
        try:
            try:
                draft, seen = draft_of(view, run)
            except Interrupt:
                draft, seen = draft_of(view, run)
        except UsageError as error:
            assert "deletes or replaces" in str(error), case
            refused += 1
            continue
        plan = draft.plan(with_writes=True)
        guard, write = plan.changes.get(A, Change())
        assert view.admits(plan), case
        assert guard.exists or not (write and write.only_removes), case
        assert not (mate and guard.conditions), case  # or it could never share the mate's pack
        for state in STATES:
            if Viewing(state).admits(plan):
                plain = Plain(state)
                assert run(plain) == seen, case
                assert plain.state == (write.apply(state, A.key) if write else state), case
    assert 0 < refused < 600


def change_of(steps, state=STATES[8], known=True):
    view = Viewing(state, known)
    plan = draft_of(view, steps)[0].plan(with_writes=True)
    return plan.changes[A], plan.rechecks, view.reads


def test_nothing_is_read_or_guarded_without_need():
    ONE = Decimal(1)
    assert STATES[8] == {"pk": "a", "n": 1, "m": 0}
    change, shapes, reads = change_of(lambda tx: tx.check(A, Attr("n").eq(1)), known=False)
    assert (len(change.guard.conditions), shapes, reads) == (1, set(), 0)
    change, shapes, reads = change_of(lambda tx: tx.update(A, remove="n"), known=False)
    assert (change.guard, reads) == (Guard(True), 0)
    change, shapes, reads = change_of(lambda tx: (tx.put(A, {}), len(tx.get(A))), known=False)
    assert (change.guard, shapes, reads) == (NO_GUARD, set(), 0)
    change, shapes, _ = change_of(lambda tx: (tx.put(A, {}), tx.check(A, Attr("n").not_exists())))
    assert (change.guard, shapes) == (NO_GUARD, set())
    change, shapes, _ = change_of(lambda tx: (tx.update(A, {"n": 5}), tx.get(A)["n"]))
    assert (change.guard, shapes) == (Guard(True, {"m": 0}), set())
    assert change_of(lambda tx: tx.put(A, {"n": 1}))[0] == Change(write=Write({"n": 1}, {}, True))
    change, *_ = change_of(lambda tx: tx.put(A, {**tx.get(A), "m": 1}))
    assert change.write == Write({"m": ONE})
    change, *_ = change_of(lambda tx: (tx.get(A, Narrow), tx.delete(A), tx.put(A, {})))
    assert change.write.replaces


def test_a_put_after_any_read_is_a_difference():
    def after_a_decline(tx):
        try:
            tx.put(A, {}, if_absent=True)
        except ConditionFailed as failure:
            tx.put(A, {"n": failure.item["n"] + 1})

    assert change_of(after_a_decline)[0].write == Write({"n": 2, "m": ABSENT})
    assert change_of(lambda tx: (tx.get(A), tx.put(A, {})))[0].write == Write(
        {"n": ABSENT, "m": ABSENT}
    )


def saved(tx, steps, error=None):
    with contextlib.suppress(KeyError), tx.savepoint():
        steps()
        if error:
            raise error


def test_mistakes():
    with pytest.raises(UsageError, match=r"table\[key\]"):
        draft_of(Viewing(None), lambda tx: tx.get("a"))
    draft_of(Viewing(None), lambda tx: tx.put(A, {"b": "x" * (400 * 1024 - 1)}))
    with pytest.raises(InvalidEffect, match="not a number"):
        text = Viewing({"pk": "a", "n": "x"}, mate=Write(deltas={"n": Decimal(1)}))
        draft_of(text, lambda tx: tx.add(A, "n", 1))


def test_guards_combine_unless_they_contradict():
    one, two = Guard(True, {"n": Decimal(1)}), Guard(True, {"n": Decimal(2)})
    assert one.both(one) == one
    assert one.both(two) is one.both(Guard(False)) is Guard(False).both(one) is None


def test_a_merged_write_that_only_removes_must_not_be_trusted_to_create():
    sets, removes = Write({"n": Decimal(1)}), Change(Guard(True), Write({"n": ABSENT}))
    assert Change(NO_GUARD, sets).then(removes, A.key) is None
    assert Change(Guard(True), sets).then(removes, A.key) == removes
    put = Change(NO_GUARD, Write(sets.values, replaces=True))
    assert put.then(removes, A.key).write.apply(None, A.key) == A.key


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (lambda tx: tx.add(A, "n", 1), False),
        (lambda tx: tx.add(A, "n", 1, ceiling=9), True),
        (lambda tx: tx.put(A, {}, if_absent=True), True),
        (lambda tx: tx.check(A, Attr("n").eq(1)), True),
    ],
)
def test_which_guards_are_worth_reading_ahead(steps, expected):
    assert change_of(steps, known=False)[0].guard.can_decline is expected


def test_open_bounds():
    span = Range(Decimal(0), True, Decimal(2), True)
    assert [span.admits(Decimal(n)) for n in range(3)] == [False, True, False]


def test_whether_the_item_was_there_is_guarded_whenever_it_mattered():
    def checks_a_new_item(tx):
        tx.update(A, {"n": 1}, create=True)
        tx.check(A, Attr("m").not_exists())

    def puts_after_an_undone_read(tx):
        saved(tx, lambda: (tx.put(A, {}), tx.get(A)), KeyError)
        tx.put(A, {"n": 1})

    assert change_of(checks_a_new_item, None)[0].guard.exists is False
    assert change_of(puts_after_an_undone_read)[0].guard.exists is True
    removes = change_of(lambda tx: tx.update(A, remove="n", create=True), None, known=False)
    assert removes[0] == Change(Guard(False), Write(replaces=True))
    assert change_of(lambda tx: (tx.get(A, Narrow), tx.delete(A), tx.put(A, {})))[1] == set()
