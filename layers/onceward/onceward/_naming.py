"""The text of an error that names a table, an attribute or a destination.

A handler may build such a name from its message, and message content must stay out of logs. So the
text keeps its names apart, and `_core/reasons.py` leaves out those that the program does not spell.
Write `InvalidEffect(naming("{} is not a number", name))`, and never put a name in an f-string.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence


class Naming(str):
    """As a string, it is the whole text, which is what the handler sees."""

    template: str
    names: Sequence[object]
    facts: Mapping[str, object]

    def showing(self, is_shown: Callable[[object], bool]) -> str:
        """The text with a `*` for each other name."""
        names = (
            name.showing(is_shown) if isinstance(name, Naming) else name if is_shown(name) else "*"
            for name in self.names
        )
        return self.template.format(*names, **self.facts)


def naming(template: str, *names: object, **facts: object) -> Naming:
    """`template` has a `{}` for each name, and a `{keyword}` for each fact, which is always shown.

    Another `Naming` can take the place of a name.
    """
    text = Naming(template.format(*names, **facts))
    text.template, text.names, text.facts = template, names, facts
    return text


def listing(names: Sequence[str], template: str = "{}") -> Naming:
    """The names with commas between them, each put in the template."""
    return naming(", ".join([template] * len(names)), *names)
