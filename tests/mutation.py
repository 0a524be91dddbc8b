"""Mutation testing of the commit and acknowledgement code, as a pytest plugin: `make mutants`.

One run learns which tests reach each line. Each mutant then meets those tests in a forked process.
"""

import ast
import copy
import faulthandler
import gc
import os
import sys
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from types import CodeType, FunctionType

import pytest
from _pytest.runner import runtestprotocol

import onceward

MODULES = """consumer relay _core/loop _core/order _core/tasks _core/history _core/runner
    _core/outcomes/acknowledging _core/outcomes/settling _core/calls/calls
    _core/stored/call_records _core/stored/receipts _sources/sqs/batch _sources/sqs/budget"""
OF_DYNAMODB = """algebra/plans staging/draft staging/forecast api/actions api/cache api/commit
    api/packing api/records batching/attempt batching/committer batching/confirming
    batching/reservations batching/serving batching/session batching/window"""
MODULES += "".join(f" _stores/dynamodb/{name}" for name in OF_DYNAMODB.split())
SWAPS = {ast.And: ast.Or, ast.Eq: ast.NotEq, ast.Is: ast.IsNot, ast.In: ast.NotIn}
SWAPS |= {ast.Lt: ast.LtE, ast.Gt: ast.GtE, ast.Add: ast.Sub}
SWAPS |= {new: old for old, new in SWAPS.items()}


def pytest_addoption(parser):
    parser.addoption("--mutate", default=MODULES, help="modules, or places such as _core/loop:40")


def replacements(node):
    changed = copy.deepcopy(node) if isinstance(node, ast.expr | ast.If) else None
    if isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS:
        changed.ops[0] = SWAPS[type(node.ops[0])]()
        yield changed
    elif isinstance(node, ast.BinOp) and type(node.op) in SWAPS:
        changed.op = SWAPS[type(node.op)]()
        yield changed
    elif isinstance(node, ast.BoolOp):
        for index in range(len(node.values)):
            rest = node.values[:index] + node.values[index + 1 :]
            yield ast.BoolOp(node.op, rest) if len(rest) > 1 else rest[0]
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        yield node.operand
    elif isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield ast.Constant(not node.value)
    elif isinstance(node, ast.IfExp):
        yield from (node.body, node.orelse)
    elif isinstance(node, ast.If):
        changed.test = ast.Constant(False)
        yield changed
    elif isinstance(node, ast.AugAssign | ast.Continue | ast.Break) or changes_state(node):
        yield ast.Pass()


def changes_state(node):
    if isinstance(node, ast.Assign):
        return not isinstance(node.targets[0], ast.Name)
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)


def mutants(path):
    """For each: the lines of the change, its text, and the module with it."""
    tree = ast.parse(path.read_text())
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    inside = {id(node) for f in functions for statement in f.body for node in ast.walk(statement)}
    for parent in ast.walk(tree):
        for name, value in ast.iter_fields(parent):
            for index, node in enumerate(value if isinstance(value, list) else [value]):
                holder, key = (value, index) if isinstance(value, list) else (vars(parent), name)
                for new in replacements(node) if id(node) in inside else ():
                    holder[key] = ast.copy_location(new, node)
                    code = compile(ast.fix_missing_locations(tree), str(path), "exec")
                    holder[key] = node
                    old, new = (ast.unparse(each).partition("\n")[0] for each in (node, new))
                    yield range(node.lineno, node.end_lineno + 1), f"{old}  =>  {new}", code


def functions_in(path):
    gc.unfreeze()  # conftest.py freezes what was imported, which hides it from `get_objects`
    functions = [each for each in gc.get_objects() if type(each) is FunctionType]
    gc.freeze()
    found = [each for each in functions if each.__code__.co_filename == str(path)]
    assert found, f"no function of {path} is loaded, so every mutant would survive"
    return found


def install(module, functions):
    codes, waiting = {}, [module]
    while waiting:
        code = waiting.pop()
        codes[code.co_qualname, code.co_firstlineno] = code
        waiting += [each for each in code.co_consts if isinstance(each, CodeType)]
    for function in functions:
        old = function.__code__
        if "<" not in old.co_qualname:
            function.__code__ = codes[old.co_qualname, old.co_firstlineno]


def passes(item):
    return not any(report.failed for report in runtestprotocol(item, log=False, nextitem=None))


def learn(items, paths):
    reach, seconds, current = defaultdict(set), {}, [0]

    def trace(frame, event, argument):
        if frame.f_code.co_filename in paths:
            reach[frame.f_code.co_filename, frame.f_lineno].add(current[0])
            return trace
        return None

    threading.settrace(trace)
    sys.settrace(trace)
    for current[0], item in enumerate(items):
        start = time.monotonic()
        assert passes(item), item.nodeid
        seconds[current[0]] = time.monotonic() - start
    sys.settrace(None)
    threading.settrace(None)
    return reach, seconds


def start(code, functions, tests, items, seconds):
    """A child that writes each test's number before it runs it, and exits 0 if all pass."""
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        return child, reader
    try:
        install(code, functions)
        with open(os.devnull, "w") as nowhere:
            for test in tests:
                os.write(writer, b"%d " % test)
                faulthandler.dump_traceback_later(5 + 2 * seconds[test], exit=True, file=nowhere)
                if not passes(items[test]):
                    os._exit(1)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    say = session.config.get_terminal_writer().line
    places = defaultdict(set)
    for place in session.config.getoption("--mutate").split():
        module, _, line = place.partition(":")
        places[Path(onceward.__file__).parent / f"{module}.py"] |= {int(line)} if line else set()
    reach, seconds = learn(session.items, set(map(str, places)))
    killers, running, totals = defaultdict(Counter), {}, Counter()

    def finish():
        child, status = os.wait()
        reader, path, line, text = running.pop(child)
        with open(reader) as numbers:
            ran = numbers.read().split()
        totals["caught" if status else "survived"] += 1
        if status and ran:
            killers[path][int(ran[-1])] += 1
        elif not status:
            say(f"{path.stem}:{line} survived {len(ran)} tests: {text}")

    for path, wanted in places.items():
        functions = functions_in(path)
        for lines, text, code in mutants(path):
            if wanted and lines[0] not in wanted:
                continue
            tests = set().union(*(reach[str(path), line] for line in lines))
            order = sorted(tests, key=lambda test: (-killers[path][test], seconds[test]))
            child, reader = start(code, functions, order, session.items, seconds)
            running[child] = reader, path, lines[0], text
            if len(running) >= (os.cpu_count() or 1):
                finish()
    while running:
        finish()
    say(f"{totals['caught']} mutants caught, {totals['survived']} survived")
    return True
