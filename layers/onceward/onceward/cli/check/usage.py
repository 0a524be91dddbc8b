"""What a function's source does with the table, bucket or destination that a variable names."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from datetime import timedelta

from onceward._outbox import services
from onceward.cli.check.code import Code, duration
from onceward.cli.check.template import Undecided


class Usage:
    def __init__(self, code: Code) -> None:
        self._code = code

    def is_given(self, variable: str, option: str) -> bool:
        """Whether the variable is given as this keyword argument, such as `payload_bucket`."""
        names = self._made_from(variable)
        return any(
            isinstance(node, ast.keyword)
            and node.arg == option
            and _mentions(node, variable, names)
            for module in self._code.modules.values()
            for node in ast.walk(module)
        )

    def table_option(self, variable: str, option: str) -> set[object]:
        """The values of an option in each Table made from the variable. None stands for unset."""
        names, values = self._made_from(variable), set[object]()
        for _, call in self._code.calls("Table"):
            given = {keyword.arg: keyword.value for keyword in call.keywords}
            if not any(_mentions(each, variable, names) for each in (*call.args, *call.keywords)):
                continue
            match given.get(option, given.get(None, ast.Constant(None))):
                case ast.Constant(value):
                    values.add(value or None)
                case _:
                    raise Undecided(f"a Table's {option} is worked out when the code runs")
        return values

    def publishes_to(self, variable: str) -> bool:
        """Whether a destination that the code uses is made from this variable."""
        names = self._made_from(variable)
        return self.uses(variable) is not None and any(
            _mentions(call, variable, names)
            for kind in services.CLASS_NAMES
            for _, call in self._code.calls(kind)
        )

    def uses(self, variable: str) -> set[str] | None:
        """The methods that are given what this environment variable names, as in `tx.put(t[k])`.

        None if the code does not use it. A module that several functions share may declare more
        tables than this one needs, so declaring one is not using it.
        """
        names = self._made_from(variable)
        used = [node for code in self._running() for node in ast.walk(code)]
        if not any(_is(node, variable, names) for node in used):
            return None
        methods = set()
        for node in used:
            match node:
                case ast.Call(ast.Attribute(attr="append" | "add"), [_], []):
                    pass  # with one argument, it is the method of a list or a set
                case ast.Call(ast.Attribute(attr=method), [ast.Subscript(table), *_]) | ast.Call(
                    ast.Attribute(attr="query" as method), [table, *_]
                ) if _is(table, variable, names):
                    methods.add(method)
        return methods

    def delays(self) -> Iterator[tuple[ast.expr, timedelta | None]]:
        """The destination of each delayed `publish`, and its delay if the source shows that."""
        running = {node for code in self._running() for node in ast.walk(code)}
        for module in self._code.modules.values():
            for node in filter(running.__contains__, ast.walk(module)):
                match node:
                    case ast.Call(ast.Attribute(attr="publish"), [destination, *_], words):
                        given = {word.arg: word.value for word in words}
                        if given.keys() & {"after", "at"}:
                            yield destination, duration(given.get("after"), module)

    def comes_from(self, expression: ast.expr, variable: str) -> bool:
        return _mentions(expression, variable, self._made_from(variable))

    def _made_from(self, variable: str) -> set[str]:
        """The top-level names whose values are made from this variable."""
        names: set[str] = set()
        for module in reversed(self._code.modules.values()):  # the imported ones first
            for node in module.body:
                match node:
                    case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                        ast.Name(name), _, ast.expr() as value
                    ) if _mentions(value, variable, names):
                        names.add(name)
        return names

    def _running(self) -> list[ast.AST]:
        """This consumer's handlers, and the functions and classes that they name, and so on."""
        defined = [
            node
            for module in self._code.modules.values()
            for node in module.body
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        ]
        names = {self._code.handler}
        found: list[ast.AST] = []
        while fresh := [
            node
            for node in defined
            if node not in found and (node.name in names or _handles(node, names))
        ]:
            found += fresh
            bodies = (each for node in fresh for line in node.body for each in ast.walk(line))
            names |= {getattr(each, "id", None) or getattr(each, "attr", "") for each in bodies}
        return found


def _is(node: ast.AST, variable: str, names: set[str]) -> bool:
    match node:
        case ast.Constant(str(text)):
            return bool(text) and text == variable
        case ast.Name(name) | ast.Attribute(ast.Name(), name):
            return name in names
    return False


def _mentions(tree: ast.AST, variable: str, names: set[str]) -> bool:
    return any(_is(node, variable, names) for node in ast.walk(tree))


def _handles(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, names: set[str]) -> bool:
    """Whether it has a decorator such as `@consumer.handler(...)`, with `consumer` in `names`."""
    for decorator in node.decorator_list:
        match decorator:
            case ast.Call(ast.Attribute(ast.Name(owner), "handler" | "undo")) if owner in names:
                return True
    return False
