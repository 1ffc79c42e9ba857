"""Unrolling for the sake of ints that only Python can compute.

    factorial = 1
    for k in range(1, 50):
        factorial *= k
        out += x**k / factorial

As a loop of the program this raises, since 34! has more than 128 bits. Unrolled, each factorial is a constant. But that
is slow to compile, and holds for one trip count only. So a function is first traced with its loops, and constant
evaluation predicts the checks that will fail. Only if one of those is still in the finished program is the function
traced again, with that loop unrolled. If that does not work, the first trace stands.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from polysched.model.expressions import Checked, postorder
from polysched.model.statements import Assign, Statement


class Overflow(NamedTuple):
    """The check with the message `fault` fails in the loop at `place`, where `symbols` have their example values."""

    fault: str
    place: str
    symbols: frozenset[str]


@dataclass
class Unrolling:
    """The overflows that one trace is to `avoid`, and those that it has `predicted`."""

    avoid: frozenset[Overflow] = frozenset()
    predicted: set[Overflow] = field(default_factory=set)

    @property
    def symbols(self) -> frozenset[str]:
        """The sizes that must be fixed."""
        return frozenset(name for overflow in self.avoid for name in overflow.symbols)

    def includes(self, place: str) -> bool:
        return any(overflow.place == place for overflow in self.avoid)

    def remaining(self, statements: Iterable[Statement]) -> frozenset[Overflow]:
        """The overflows that the finished program would report. Where only low bits are used, the check is gone."""
        if not self.predicted:
            return frozenset()
        bodies = [statement.body for statement in statements if isinstance(statement.body, Assign)]
        nodes = postorder(root for body in bodies for root in (body.target, body.value))
        faults = {node.message for node in nodes if isinstance(node, Checked)}
        return frozenset(overflow for overflow in self.predicted if overflow.fault in faults)
