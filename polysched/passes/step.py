"""A step: the name of a pass and its arguments, as plain data."""

from __future__ import annotations

import json
import operator
from dataclasses import dataclass
from typing import Any

from polysched.errors import ArgumentError


@dataclass(frozen=True, init=False, repr=False)
class Step:
    """A call of one of `Schedule`'s methods: `Step("skew", "j", by="i")` is `schedule.skew("j", by="i")`.

    Arguments are what JSON can hold, so a tuple comes back as a list. Options that are None are left out.
    """

    name: str
    _arguments: str

    def __init__(self, name: str, /, *args: object, **options: object) -> None:
        given = {key: value for key, value in sorted(options.items()) if value is not None}
        try:
            text = json.dumps([args, given], default=operator.index)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"{name} takes names, integers, and lists and dicts of them: {error}") from None
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "_arguments", text)

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(json.loads(self._arguments)[0])

    @property
    def options(self) -> dict[str, Any]:
        return dict(json.loads(self._arguments)[1])

    def __str__(self) -> str:
        """The call as it is written in Python. A tree's text is cut short."""
        args, options = self.args, self.options
        if self.name == "adopt":
            return "adopt(...)"
        if self.name == "within" and len(args) == 2 and isinstance(args[1], str):
            return f"within({args[0]}, {Step(args[1], *options.get('args', ()), **options.get('options', {}))})"
        by_loop = args[0] if len(args) == 1 and isinstance(args[0], dict) else {}
        if by_loop and all(map(str.isidentifier, by_loop)) and not options:
            options, args = by_loop, ()
        parts = [*map(_spelled, args), *(f"{key}={_spelled(value)}" for key, value in options.items())]
        return f"{self.name}({', '.join(parts)})"

    __repr__ = __str__


def _spelled(value: object) -> str:
    return repr(value) if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
