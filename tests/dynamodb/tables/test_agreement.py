"""Whether a table is queried or versioned is kept where every consumer of it looks."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from onceward import Consumer, Table
from onceward.errors import SetupError, StoreError
from onceward.local import Response
from tests.support import Memory

PLAIN = Table("shop", key="pk", sort_key="sk")
QUERIED, VERSIONED = replace(PLAIN, queried=True), replace(PLAIN, version="v")
ARN = "arn:aws:dynamodb:us-east-1:123456789012:table/shop"
RECORD = "onceward:table#8d9001d32c6a703d"
GUARDED = pytest.mark.parametrize("guarded", [QUERIED, VERSIONED], ids=["queried", "version"])
_ids = count()


def write(tx, table):
    tx.put(table["o", f"LINE{next(_ids)}"], {})


def read(tx, table):
    return tx.query(table, "o") if table.queried else tx.get(table["o", "HEAD"])


class Process:
    """A function's process, which keeps what it has learnt apart from the others in this test."""

    def __init__(self, name, table, *steps, function=None):
        self.consumer, self.memory = Consumer(name), Memory(*{table} - {None})
        self.context = SimpleNamespace(
            function_name=function or name, get_remaining_time_in_millis=lambda: 30_000
        )

        @self.consumer.handler(key="id")
        def handle(message: dict, tx):
            for step in steps:
                with suppress(Exception):  # catching a refusal must not let the message commit
                    step(tx, table)

    def run(self):
        with self.memory.in_use():
            try:
                return self.consumer.process({"id": next(_ids)}, self.context)
            except (SetupError, StoreError) as error:
                return str(error)


@pytest.fixture
def stack(onceward):
    return onceward(Consumer("unused"), PLAIN)


@GUARDED
@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("names", [("shop", "shop"), ("shop", ARN), (ARN, "shop")])
def test_a_writer_without_what_a_reader_relies_on_is_refused(stack, guarded, read_only, names):
    reader = Process("closer", replace(guarded, name=names[0], read_only=read_only), read)
    assert reader.run() == "committed"
    refusal = Process("adder", replace(PLAIN, name=names[1]), write).run()
    assert "in every writer, as consumer closer in function closer relies on it" in refusal
    assert stack.items(PLAIN) == []
    assert Process("other", guarded, read).run() == "committed"  # the refused one is not listed


@GUARDED
def test_a_reader_is_refused_until_a_writer_that_came_first_declares_it(stack, guarded):
    warm, reader = Process("adder", PLAIN, write), Process("closer", guarded, read)
    assert warm.run() == "committed"
    assert "by consumer adder in function adder" in reader.run()
    assert warm.run() == Process("adder", PLAIN, write).run() == "committed"
    assert Process("adder", guarded, write).run() == reader.run() == "committed"
    assert "in every writer" in Process("adder", PLAIN, write).run()  # a rollback


def test_functions_of_one_consumer_are_separate_writers(stack):
    Process("orders", PLAIN, write, function="api").run()
    assert "in function api" in Process("orders", QUERIED, write, read).run()


@GUARDED
def test_a_table_s_only_consumer_can_turn_it_on(stack, guarded):
    for table in PLAIN, guarded:
        assert Process("orders", table, read, write).run() == "committed"


def test_writers_can_gain_queried_one_after_another(stack):
    for name, table in ("a", PLAIN), ("b", PLAIN), ("a", QUERIED), ("b", PLAIN), ("b", QUERIED):
        assert Process(name, table, write).run() == "committed"
    assert Process("c", QUERIED, read).run() == "committed"


def test_two_writers_that_both_gain_a_version_do_not_wait_for_each_other(stack):
    for name in "ab":
        Process(name, PLAIN, write).run()
    a, b = (Process(name, VERSIONED, read, write) for name in "ab")
    assert "without version='v' by consumer b" in a.run()
    assert b.run() == a.run() == "committed"


@GUARDED
@pytest.mark.parametrize("one_process", [False, True])
def test_a_rollback_needs_nothing(stack, guarded, one_process):
    cache = {}
    for table in PLAIN, guarded, PLAIN:
        process = Process("orders", table, read, write)
        process.cache = cache if one_process else {}
        assert process.run() == "committed"
    assert Process("other", PLAIN, write).run() == "committed"
    assert "by consumer orders" in Process("closer", guarded, read).run()


@GUARDED
@pytest.mark.parametrize("order", [1, -1])
def test_a_rollback_leaves_the_need_of_another_reader(stack, guarded, order):
    warm = Process("b", guarded, read, write)
    for process in [Process("a", guarded, read, write), warm][::order]:
        assert process.run() == "committed"
    a = Process("a", PLAIN, write)
    for writer in a, Process("c", PLAIN, write):
        assert "as consumer b in function b relies on it" in writer.run()
    assert warm.run() == "committed"
    assert Process("b", PLAIN, write).run() == a.run() == "committed"


@GUARDED
def test_a_second_table_object_in_one_process_is_not_a_rollback(stack, guarded):
    steps = [lambda tx: read(tx, guarded)]
    process = Process("orders", None, lambda tx, _: steps[-1](tx))
    assert process.run() == "committed"
    steps.append(lambda tx: write(tx, PLAIN))
    assert "in every writer" in process.run()


@GUARDED
def test_nor_is_it_if_a_new_process_uses_that_object_first(stack, guarded):
    assert Process("orders", guarded, read).run() == "committed"
    cold = Process("orders", PLAIN, write)
    cold.memory = Memory.with_every_table()
    assert "in every writer" in cold.run()


def test_a_version_of_another_name_does_not_count(stack):
    Process("a", VERSIONED, read).run()
    assert "version='v'" in Process("b", replace(PLAIN, version="w"), write).run()


@GUARDED
def test_deleting_the_record_turns_it_off(stack, guarded):
    Process("gone", guarded, read, write).run()
    plain = Process("orders", PLAIN, write)
    assert f"delete the idempotency table's item {RECORD}." in plain.run()
    stack.client("dynamodb").delete_item(TableName="idempotency", Key={"id": {"S": RECORD}})
    assert plain.run() == "committed"


@GUARDED
def test_a_plain_read_needs_no_declaration_and_holds_nobody_up(stack, guarded):
    steps = [Process("viewer", PLAIN, read), Process("closer", guarded, read, write)]
    assert [each.run() for each in steps * 2] == ["committed"] * 4


def test_tables_of_one_name_in_two_accounts_are_two_tables(stack):
    Process("closer", replace(QUERIED, name=ARN), read).run()
    writer = Process("adder", replace(PLAIN, name=ARN.replace("1234", "4321")), write)
    with suppress(Exception):  # moto has no such table
        writer.run()
    assert "consumer adder" in stack.item("idempotency", RECORD)["onceward_entries"]


def test_of_a_reader_and_a_writer_that_start_together_one_is_refused(stack):
    reader, writer = Process("closer", QUERIED, read), Process("adder", PLAIN, write)
    got = []

    def rival(request, send):
        with ThreadPoolExecutor(1) as pool:
            got.append(pool.submit(reader.run).result())
        return send()

    stack.inject(rival, "PutItem", outside=True, when=lambda request: RECORD in str(request.params))
    assert "in every writer" in writer.run()
    assert got == ["committed"]


def test_only_a_process_s_first_use_makes_a_request(stack):
    Process("orders", QUERIED, read, write).run()
    process, made = Process("orders", QUERIED, read, write), []
    for _ in range(2):
        stack.requests.clear()
        process.run()
        made.append([each.operation for each in stack.requests if RECORD in str(each.params)])
    assert made == [["BatchGetItem"], []]


def test_nothing_is_written_while_the_record_is_out_of_reach(stack):
    writer = Process("adder", PLAIN, write)
    denied = Response.of({"__type": "AccessDeniedException"}, 400)
    stack.inject(
        lambda request, send: denied,
        outside=True,
        when=lambda request: RECORD in str(request.params),
    )
    assert "AccessDenied" in writer.run()
    assert stack.items(PLAIN) == []
    assert writer.run() == "committed"


def test_functions_with_different_layouts_share_the_record(stack, monkeypatch):
    Process("closer", QUERIED, read).run()
    monkeypatch.setenv("IDEMPOTENCY_LAYOUT", "status_attr=state")
    assert "in every writer" in Process("adder", PLAIN, write).run()
    assert Process("adder", QUERIED, write).run() == "committed"


def test_a_refused_batch_asks_once_and_is_never_poison(consume):
    def handler(message: dict, tx):
        write(tx, PLAIN)

    stack = consume(handler, PLAIN, options={"poison": Exception})
    Process("closer", QUERIED, read).run()
    stack.send({"id": "a"}, {"id": "b"})
    invocation = stack.deliver()
    assert invocation.outcomes == ["failed"] * 2
    reads = [each for each in invocation.requests if each.operation == "BatchGetItem"]
    assert sum(RECORD in str(each.params) for each in reads) == 1
