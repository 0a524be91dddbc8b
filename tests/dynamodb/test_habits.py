"""Which items are guessed for a message, from the plans of earlier ones."""

import pytest

from onceward import Table
from onceward._stores.dynamodb.algebra import queries
from onceward._stores.dynamodb.algebra.plans import Change, Guard, Plan
from onceward._stores.dynamodb.batching.habits import BOUNDS, READS, SAMPLE_EVERY, SAMPLES, Habits

own = Table("idempotency", key="id")
plain = Table("plain", key="pk")
rows = Table("rows", key="pk", sort_key="sk", queried=True)


def reading(*items):
    return Plan(dict.fromkeys(items, Change(Guard(True))), read=set(items))


def taught(plan_of, bodies):
    habits = Habits()
    for body in bodies:
        habits.learn(body, plan_of(body), own)
    return habits


def order(number):
    return {"id": f"o-{number}", "n": 100 + number, "to": {"shops": [f"s{number * 7}"]}, "v": "1"}


@pytest.mark.parametrize(
    "key",
    [
        lambda body: body["id"],
        lambda body: body["n"],
        lambda body: f"SHOP#{body['to']['shops'][0]}#ORDER#{body['id']}",
        lambda body: "totals",
    ],
)
def test_a_key_is_guessed_from_fields_and_fixed_text(key):
    habits = taught(lambda body: reading(plain[key(body)], own[body["id"]]), map(order, (2, 3)))
    assert habits.guess(order(58), own) == {plain[key(order(58))]: READS}


def test_a_key_that_is_worked_out_is_not_guessed():
    habits = taught(lambda body: reading(plain[body["id"].upper()]), map(order, range(2, 9)))
    assert habits.guess(order(58), own) == {}


def test_what_few_runs_read_is_not_read_ahead():
    def plan_of(body):
        return reading(plain[body["id"]]) if body["n"] < 105 else Plan({})

    habits = taught(plan_of, map(order, range(2, 10)))
    assert (habits.uses, habits.guess(order(58), own)) == (0, {})


def test_a_query_begins_with_its_partitions_counter():
    def plan_of(body):
        plan = reading(queries.counter_of(own, rows, body["id"]))
        plan.changes[rows[body["id"], body["n"]]] = Change(Guard(False))
        return plan

    assert taught(plan_of, map(order, (2, 3))).guess(order(58), own) == {
        rows["o-58", 158]: BOUNDS,
        queries.counter_of(own, rows, "o-58"): READS,
    }


@pytest.mark.parametrize(
    "body",
    [None, "text", [], {}, {"id": ""}, {"id": ["a"]}, {"id": "x" * 3000}, {"id": "\ud800"}]
    + [{"n": n} for n in ("many", "NaN", "1e999999", True, 10**400)],
)
def test_a_message_of_another_shape_gets_no_guess(body):
    habits = taught(lambda one: reading(plain[one["id"]], plain[one["n"]]), map(order, (2, 3)))
    assert habits.guess(body, own) == {}


def test_a_changed_habit_is_learnt():
    habits = taught(lambda body: reading(plain[body["id"]]), map(order, range(2, 20)))
    for body in map(order, range(200, 200 + SAMPLES * SAMPLE_EVERY)):
        habits.learn(body, reading(plain[body["n"]]), own)
    assert habits.guess(order(58), own) == {plain[158]: READS}
