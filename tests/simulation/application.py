"""The simulated function: a real consumer, its handler, and the provider that it calls."""

import re
from functools import partial

from pydantic import BaseModel, field_validator

from onceward import Consumer, Table
from onceward._dynamodb import wire
from onceward.local import faults
from onceward.local.services import tables
from tests.simulation import programs
from tests.simulation.history import Call


def items_of(scenario):
    version = programs.VERSION if scenario.versioned else None
    things = Table("things", key="pk", version=version)
    parts = Table("parts", key="pk", sort_key="sk", version=version, queried=scenario.queried)
    rows = programs.ROWS if scenario.queried else "C"
    return {"A": things["a"], "B": things["b"]} | {row: parts[programs.ROWS[row]] for row in rows}


def items_in(request, items):
    """Our name for each item that a request reads or writes, or None for any other item."""
    if request.service != "dynamodb":
        return []
    if request.operation == "BatchGetItem":
        keys = [key for each in request.params["RequestItems"].values() for key in each["Keys"]]
    else:
        keys = [item for _, item in tables.named_items(request)]
    parts = ({name: key[name] for name in ("pk", "sk") if name in key} for key in keys)
    known = {name: wire.key_of(item) for name, item in items.items()}
    return [next((name for name in known if known[name] == part), None) for part in parts]


def consumer(world):
    scenario = world.scenario

    class Body(BaseModel):
        key: str
        code: str

        @field_validator("key")
        @classmethod
        def suits_this_deploy(cls, key):
            if any(scenario.messages[number].key == key for number in world.receive.rejected):
                raise ValueError("this deploy does not know such a message")
            return key

    def handle(message: Body, tx):
        receive, number = world.receive, world.numbers[tx.message.id]
        receive.runs[number] += 1
        names = {
            "call": partial(_call, world, tx, message.key),
            "die": partial(_die, world),
            "busy": lambda: world.spells.meets(receive, "busy", (None, message.key).__contains__),
            "work": world.clock.work,
            "PARTS": world.items["C"].table,
        }
        try:
            dawdling = _Dawdling(tx, world.clock) if scenario.concurrency > 1 else tx
            programs.run(message.code, dawdling, world.items | names)
            world.reach("run")
        finally:
            receive.ran_at[number] = len(world.steps)

    def undo(result: dict, idempotency_key: str):
        _serve(world, Call(world.receive, result["token"], "undo", None), idempotency_key)

    made = Consumer("sim", concurrency=scenario.concurrency)
    made.handler(key="key")(handle)
    codes = "".join(message.code for message in scenario.messages)
    for name in set(re.findall(r"call\d+", codes)) if scenario.undo else ():
        made.undo(name)(undo)
    return made


class _Dawdling:
    """Lets other threads in before each use of a transaction."""

    def __init__(self, tx, clock):
        self._tx, self._clock = tx, clock

    def __getattr__(self, name):
        self._clock.wait(self._clock.random.choice([0, 0, 0, 0.003, 0.02]))
        return getattr(self._tx, name)


def _call(world, tx, key, name, argument=None):
    call = Call(world.receive, key, name, argument)
    world.calls.append(call)

    def provider(argument: int | None, idempotency_key: str) -> dict:
        _serve(world, call, idempotency_key)
        return {"text": programs.answer(key, name, argument), "token": idempotency_key}

    return tx.call(name, provider, argument)["text"]


def _serve(world, call, token):
    """The provider's side of a call or an undo."""
    if call.by.invocation.killed:
        raise faults.Killed
    if call.name == "undo":
        world.undos.append(call)
    call.token, call.ending, call.overdue = token, "refused", call.by.end is not None
    if world.spells.meets(call.by, "provider down"):
        raise programs.Refused
    call.ending = "declined" if call.argument == programs.DECLINED else "made"
    match world.reach("call"):
        case "call refused":
            call.ending = "refused"
            raise programs.Refused
        case "call times out":
            call.ending = "timed out"
            raise TimeoutError
        case "killed in call":
            _kill(world)
    world.clock.wait(world.clock.random.choice([0.01, 0.03]))


def _die(world):
    world.receive.upsets.append("killer")
    _kill(world)


def _kill(world):
    world.receive.invocation.kill("Runtime.ExitError: killed")
    raise faults.Killed
