"""Keep GCC from working out the mask of a load in vectors.

    vector for j in range(8): y[j] = x[j] if j < 7 else 0      ->      ... x[j] if _zero + j < 7 else 0

Where it knows the mask, release 12.2 loads the whole vector and then blends it. That reads past the array, and kills
the process if the array ends where its pages do. So a zero that it cannot see through goes into each such test.
"""

from dataclasses import dataclass

from polysched.codegen.c.indices import Indices
from polysched.codegen.c.precedence import Code, Precedence
from polysched.lower.cpu.nodes import Vectors, descendants
from polysched.lower.cpu.vectors import needs_fence, under_conditions
from polysched.lower.ir import For, Let
from polysched.model.index import Call

# No name of a user's starts with an underscore.
_ZERO = "_zero"


@dataclass(frozen=True, kw_only=True)
class HiddenTests(Indices):
    """Adds the zero to a comparison of a `hidden` variable, unless a size already makes it unknown."""

    hidden: frozenset[str]

    def _comparison(self, atom: Call) -> Code:
        code, variables = super()._comparison(atom), atom.operands[0].variables
        if variables.isdisjoint(self.hidden) or not variables.isdisjoint(self.sizes):
            return code
        return Code(f"{_ZERO} + {code}", Precedence.COMPARISON)


def tested_variables(loop: For) -> frozenset[str]:
    """Those that change from lane to lane, if the loop has accesses under a mask."""
    if not isinstance(loop, Vectors) or needs_fence(loop) or not any(under_conditions(loop.body)):
        return frozenset()
    return frozenset([loop.variable, *(node.variable for node in descendants(loop.body) if isinstance(node, Let))])


def with_hidden_zero(lines: list[str]) -> list[str]:
    """It comes first in the function, so that GCC can compute each mask ahead of the loops."""
    is_used = any(f"{_ZERO} + " in line for line in lines)
    return [f"const long long {_ZERO} = ps::hidden_zero();"] * is_used + lines
