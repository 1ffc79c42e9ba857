"""What statements compute, counted in instructions. A multiply-add is one, and a call of the library is many."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from polysched.model.dtypes import ACCUMULATORS, FLOAT64, HALVES
from polysched.model.expressions import (
    Apply,
    Checked,
    Constant,
    Element,
    Expression,
    IndexValue,
    Scalar,
    Shuffle,
    postorder,
)
from polysched.model.index import Index
from polysched.model.state import State
from polysched.model.statements import Assign, Body, Instruction, Leave, Opaque
from polysched.model.tree import Node, statement_names

_FREE = "unrounded", "view", "real", "imag", "complex", "positive", "negative", "absolute", "fabs", "conjugate"
# For float32, with IEEE's rounding and the special cases. Any other operation is one instruction.
_INSTRUCTIONS = {
    **dict.fromkeys(_FREE, 0),
    "rough_exp": 2,
    **dict.fromkeys(("divide", "reciprocal", "sqrt", "exp", "exp2"), 9),
    **dict.fromkeys(("floor_divide", "remainder", "fmod", "tanh", "expm1", "hypot", "erf", "cbrt"), 20),
    **dict.fromkeys(("log", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh", "erfc"), 25),
    **dict.fromkeys(("arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh", "arctanh"), 30),
    **dict.fromkeys(("power", "float_power", "logaddexp", "logaddexp2", "gcd", "lcm"), 70),
}
_DIVISIONS = "divide", "reciprocal", "floor_divide", "remainder", "fmod", "gcd", "lcm"
# From so many instructions on, an operation is a routine, which takes twice as many in float64.
SLOW = 9
# An operation on complex numbers, or on an accumulator of several words, is so many on real ones.
_COMPOSITE = 4
# A division of indices by a constant, and by a size.
_BY_CONSTANT, _BY_SIZE = 2, 16


@dataclass(frozen=True)
class Operations:
    """`instructions` in all, of which `doubles` are in float64, and some in `divisions` or in the `library`.

    The longest chain of them has `depth`. `recurrence` is the longest from a load of an array to a store to it.
    """

    instructions: float = 0
    doubles: float = 0
    divisions: float = 0
    library: float = 0
    depth: float = 0
    recurrence: float = 0
    shuffles: int = 0
    itemsize: int = 1


@lru_cache(maxsize=4096)
def operations(bodies: tuple[Body, ...]) -> Operations:
    """Without loads, stores and addresses. What several of the bodies share counts once, and what is `fixed` not."""
    written = {body.target.array for body in bodies if isinstance(body, Assign)}
    instructions = doubles = divisions = library = 0.0
    depth: dict[Expression, float] = {}
    since_load: dict[Expression, float] = {}
    nodes = postorder(root for body in bodies for root in _roots(body))
    known = fixed(bodies)
    for node in nodes:
        own = 0 if node in known else instructions_of(node)
        instructions += own
        doubles += own * (isinstance(node, Apply) and is_double(node))
        divisions += own * (isinstance(node, Apply) and node.operation in _DIVISIONS)
        library += own * calls_library(node)
        depth[node] = own + max((depth[child] for child in node.children), default=0)
        if isinstance(node, Element) and node.array in written:
            since_load[node] = 0
        elif chains := [since_load[child] for child in node.children if child in since_load]:
            since_load[node] = own + max(chains)
    # C is counted by its operators.
    opaque = sum(sum(map(body.code.count, "+-*/(")) for body in bodies if isinstance(body, Opaque))
    shuffles = sum(-(-node.dtype.itemsize // 4) for node in nodes if isinstance(node, Shuffle))
    itemsize = max((node.dtype.itemsize for node in nodes if isinstance(node, Element)), default=1)
    longest, recurrence = max(depth.values(), default=0), max(since_load.values(), default=0)
    return Operations(
        instructions + opaque, doubles, divisions, library, longest + opaque, recurrence, shuffles, itemsize
    )


def operations_under(state: State, node: Node) -> Operations:
    """Those of one run of each statement."""
    return operations(tuple(state.statements[name].body for name in statement_names(node)))


@lru_cache(maxsize=4096)
def fixed(bodies: tuple[Body, ...]) -> frozenset[Expression]:
    """What needs only constants and scalar arguments, as `exp(-alpha)` does. Compilers take it out of loops."""
    found = set[Expression]()
    for node in postorder(root for body in bodies for root in _roots(body)):
        if isinstance(node, Constant | Scalar | Apply | Checked) and found.issuperset(node.children):
            found.add(node)
    return frozenset(found)


def instructions_of(node: Expression) -> float:
    """Those of the node itself, without its operands."""
    if isinstance(node, IndexValue):
        return index_instructions([node.value])
    if not isinstance(node, Apply):
        return isinstance(node, Checked | Shuffle)
    if node.operation in ("add", "subtract") and any(_is_unrounded(operand) for operand in node.operands):
        return 0  # It is one instruction with its product.
    if node.operation == "cast":
        return 0 if node.dtype.kind in "iu" and node.operands[0].dtype.kind in "iub" else 1
    count = _INSTRUCTIONS.get(node.operation, 1)
    if node.operation == "power" and isinstance(exponent := node.operands[1], Constant):
        count = _power_instructions(exponent) or count
    if count >= SLOW and is_double(node):
        count *= 2
    if node.dtype.kind == "c" or node.dtype in ACCUMULATORS:
        count *= _COMPOSITE
    return count + 0.5 * (node.dtype in HALVES and count > 0)  # Each result is rounded to a half.


def calls_library(node: Expression) -> bool:
    """Whether it takes a root, or is a function such as `exp`. A whole power is only products."""
    if not isinstance(node, Apply) or node.operation in _DIVISIONS or _INSTRUCTIONS.get(node.operation, 1) < SLOW:
        return False
    exponent = node.operands[-1]
    is_whole = isinstance(exponent, Constant) and exponent.value == np.rint(exponent.value.real)
    return not (node.operation == "power" and is_whole)


def _power_instructions(exponent: Constant) -> int | None:
    """A small whole power is a few products, and a half adds a root."""
    twice = 2 * float(np.real(exponent.value))
    if not abs(twice) <= 16 or twice != round(twice):
        return None
    return max(int(abs(twice) // 2) - 1, 1) + SLOW * (twice % 2 != 0) + SLOW * (twice < 0)


def index_instructions(values: Iterable[Index]) -> int:
    """Those of the divisions, comparisons and choices in some indices. Sums fold into addresses."""
    total = 0
    for call in {call for value in values for call in value.calls()}:
        if call.operator in ("div", "mod"):
            total += _BY_CONSTANT if call.operands[1].is_constant else _BY_SIZE
        else:
            total += call.operator not in ("and", "or", "not")
    return total


def _roots(body: Body) -> tuple[Expression, ...]:
    match body:
        case Assign(target, value):
            return *target.children, value
        case Instruction():
            return *(child for element in (*body.results, *body.sources) for child in element.children), *body.values
        case Leave():
            return (body.test,)
    return ()


def _is_unrounded(node: Expression) -> bool:
    while isinstance(node, Apply) and node.operation in ("negative", "cast"):
        node = node.operands[0]
    return isinstance(node, Apply) and node.operation == "unrounded"


def is_double(node: Apply) -> bool:
    dtypes = node.dtype, node.operands[-1].dtype
    return any(dtype == FLOAT64 or dtype == np.complex128 or dtype in ACCUMULATORS for dtype in dtypes)
