"""What a nest is, apart from the names of its arrays and from the integers that may count its copies.

    for i: mask[i] = labels[i + 4] == 3         shape    for i: _[i + _] = _[i + _] == _
                                                arrays   mask, labels
                                                numbers  0, 4, 3

Nests of one shape differ in nothing else, so code that a trace has unrolled is found by comparing tuples.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import islpy as isl

from polysched.model.expressions import COMPARISONS, Apply, Constant, Element, Expression, postorder
from polysched.model.index import Index
from polysched.model.state import State, memoized
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, Node, Sequence, Values, children
from polysched.polyhedra.names import escape

# These cost the same, and give the same, whether an operand is a constant or a variable.
_COUNTING = frozenset({*COMPARISONS, "add", "subtract", "multiply", "where"})


@dataclass(frozen=True)
class Form:
    """`arrays` has a name for each element that the statements touch, and `written` those of their targets."""

    shape: Hashable
    arrays: tuple[str, ...]
    numbers: tuple[int, ...]
    written: frozenset[str]


def is_plain(state: State) -> bool:
    """Whether the tree is only serial loops and sequences, around assignments that each stand in one place."""
    for node in state.tree.contents.nodes:
        match node:
            case Leaf():
                statement = state.statements[node.statement]
                is_fine = node.instances is statement.domain and isinstance(statement.body, Assign)
            case Loop():
                is_fine = node.is_serial and not node.unroll
            case _:
                is_fine = isinstance(node, Sequence) and node.ordered
        if not is_fine:
            return False
    return all(len(leaves) == 1 for leaves in state.leaves.values())


@memoized
def form_of(state: State, nest: Node, around: tuple[Loop, ...] = ()) -> Form:
    """The form of a node of a plain tree, inside the loops `around`."""
    arrays: list[str] = []
    numbers: list[int] = []
    written: set[str] = set()

    def shape_of(node: Node, dims: tuple[Values, ...]) -> Hashable:
        if not isinstance(node, Leaf):
            own = node.dims if isinstance(node, Loop) else ()
            return len(own), *(shape_of(child, dims + own) for child in children(node))
        statement = state.statements[node.statement]
        assert isinstance(statement.body, Assign)
        written.add(statement.body.target.array)
        domain = _unnamed(statement.domain, statement.name)
        times = tuple(_unnamed(dim[statement.name], statement.name) for dim in dims)
        return statement.iterators, statement.run, domain, times, _body_shape(statement.body, arrays, numbers)

    shape = shape_of(nest, tuple(dim for loop in around for dim in loop.dims))
    return Form(shape, tuple(arrays), tuple(numbers), frozenset(written))


def inner_nodes(body: Assign) -> list[Expression]:
    """All but the constants, of which one copy may share two that another does not. Bodies of one shape line up."""
    return postorder([body.target, body.value], lambda node: isinstance(node, Constant))


def is_counter(user: Expression, operand: Expression) -> bool:
    """Whether `operand` is a constant that is among a form's numbers."""
    is_integer = type(operand) is Constant and operand.dtype.kind == "i"
    return is_integer and isinstance(user, Apply) and user.operation in _COUNTING


def _body_shape(body: Assign, arrays: list[str], numbers: list[int]) -> Hashable:
    positions: dict[Expression, int] = {}

    def spelled(user: Expression, part: object) -> Hashable:
        if isinstance(part, tuple):
            return tuple([spelled(user, item) for item in part])
        if isinstance(part, Constant) and is_counter(user, part):
            numbers.append(int(part.value))
            return part.dtype
        return positions.get(part, part) if isinstance(part, Expression) else part

    rows: list[Hashable] = []
    for node in inner_nodes(body):
        if isinstance(node, Element):
            arrays.append(node.array)
            numbers += [subscript.constant for subscript in node.indices]
            at = [x.terms if isinstance(x, Index) else spelled(node, x) for x in node.subscripts]
            rows.append((node.dtype, node.guard, *at))
        else:
            rows.append((type(node), spelled(node, tuple(vars(node).values()))))
        positions[node] = len(positions)
    return *rows, positions.get(body.value, body.value)


def _unnamed(value: isl.Set | isl.PwAff, statement: str) -> str:
    return str(value).replace(f" {escape(statement)}[", " [")
