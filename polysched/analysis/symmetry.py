"""Nests that compute a symmetric matrix, as `x.T @ x` or a table of distances does.

    for i, for j                                for i, for j >= i
      c[i, j] = 0                                 c[i, j] = 0
      for k: c[i, j] += x[k, i] * x[k, j]   ->    for k: c[i, j] += x[k, i] * x[k, j]
                                                for i, for j < i: c[i, j] = c[j, i]

Each statement has to give the same value with `i` and `j` swapped. Two laws are used, which floats obey exactly: the
operands of `+` and `*` may change places, and `a - b` has the square and the absolute value of `b - a`.
"""

from collections.abc import Hashable

import islpy as isl

from polysched.analysis.expansions import Expansion, Line
from polysched.analysis.spans import in_loops, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.dtypes import is_complex, is_float
from polysched.model.expressions import Apply, Checked, Element, Expression, loads_of, postorder, substitute
from polysched.model.index import TRUE, Index, at_least, index, less
from polysched.model.state import State
from polysched.model.statements import Assign, substituted
from polysched.model.tree import Loop, Place, chain
from polysched.polyhedra.sets import SET, coordinate


def mirrored(state: State, rows: Loop) -> Expansion:
    """The passes for the nest whose first two loops are `rows` and the one in it. Raises unless it is symmetric."""
    if len(pair := chain(rows)[:2]) < 2:
        raise IllegalSchedule(f"needs a loop over columns directly in {rows.name}")
    places = state.places_under(rows)
    if any(place.is_marked or not all(x.is_serial and len(x.dims) == 1 for x in place.loops) for place in places):
        raise IllegalSchedule(f"needs serial loops with no mark in or around {rows.name}")
    i, j = outer_names(pair)
    swap = {i: index(j), j: index(i)}
    bodies = [_in_loops(state, place) for place in places]
    target, first = bodies[0].target, places[0]
    _check_result(state, target, i, j)
    if first.loops[-1] is not pair[1] or target in loads_of(bodies[0].value):
        raise IllegalSchedule(f"needs {first.leaf.statement} to give each element of {target.array} a first value")

    expansion, upper = Expansion(state, rows), list[Line]()
    for place, body in zip(places, bodies, strict=True):
        name = place.leaf.statement
        others = [load for load in loads_of(body.value) if load is not target]
        if body.target is not target or any(_shares_storage(state, load, target) for load in others):
            raise IllegalSchedule(f"needs {name} to touch only its own element of {target.array}")
        swapped = substitute(body.value, swap)
        is_alike = _form(body.value, target) == _form(swapped, substitute(target, swap))
        if not is_alike or not _runs_both_ways(state, place, first, len(expansion.outer)):
            raise IllegalSchedule(f"finds that {name} may give another value with {i} and {j} swapped")
        run = state.statements[name].run
        upper.append(Line("upper", body, (place,), place.loops, only=at_least(index(j), index(i)), run=run))
    lower = Line(
        "lower", Assign(target, substitute(target, swap)), (first,), first.loops, only=less(index(j), index(i))
    )
    expansion.nests += [("upper", upper), ("lower", [lower])]
    return expansion


def _in_loops(state: State, place: Place) -> Assign:
    name = place.leaf.statement
    body = substituted(state.statements[name].body, in_loops(state, place))
    if not isinstance(body, Assign) or any(isinstance(node, Checked) for node in postorder([body.value])):
        raise IllegalSchedule(f"needs assignments that check nothing, and {name} is none")
    if len(state.places_of(name)) > 1:
        raise IllegalSchedule(f"needs all of {name} in one place")
    return body


def _check_result(state: State, target: Element, i: str, j: str) -> None:
    """Each pair of values has an element of its own: one subscript is `i`, one is `j`, and the rest have neither."""
    moving = [x for x in target.subscripts if not isinstance(x, Index) or not x.variables.isdisjoint((i, j))]
    is_plain = target.guard == TRUE and state.arrays[target.array].overlap is None
    if not is_plain or len(moving) != 2 or set(moving) != {index(i), index(j)}:
        raise IllegalSchedule(f"needs {i} and {j} to be two subscripts of {target.array}")


def _shares_storage(state: State, first: Element, second: Element) -> bool:
    return state.arrays[first.array].storage == state.arrays[second.array].storage


def _runs_both_ways(state: State, place: Place, first: Place, depth: int) -> bool:
    """Whether its iterations stay the same with the two loops at `depth` swapped, and `first` starts each element."""
    points = state.sizes.given(place.times(place.loops).range())
    space = points.get_space()
    swap = isl.MultiPwAff.identity_on_domain_space(space)
    swap = swap.set_at(depth, coordinate(space, depth + 1)).set_at(depth + 1, coordinate(space, depth))
    elements = points.project_out(SET, depth + 2, points.dim(SET) - depth - 2)
    is_started = elements.is_subset(first.times(first.loops).range())
    return is_started and points.preimage_multi_pw_aff(swap).is_equal(points)


def _form(root: Expression, own: Element) -> Hashable:
    """Equal for two values if the laws make them so. Each may read its `own` element."""
    forms: dict[Expression, Hashable] = {}
    # Of a difference, where its sign does not matter.
    unsigned: dict[Expression, Hashable] = {}
    for node in postorder([root]):
        forms[node] = "own" if node is own else node
        if isinstance(node, Apply) and not is_complex(node.dtype):
            operands = [forms[operand] for operand in node.operands]
            if node.operation == "subtract" and is_float(node.dtype):
                unsigned[node] = "difference", frozenset(operands)
            is_square = node.operation == "multiply" and node.operands[0] is node.operands[1]
            if is_square or node.operation in ("square", "absolute"):
                operands = [unsigned.get(operand, forms[operand]) for operand in node.operands]
            commutes = node.operation in ("add", "multiply")
            forms[node] = node.dtype, node.operation, frozenset(operands) if commutes else tuple(operands)
    return forms[root]
