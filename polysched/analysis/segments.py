"""Segments: loops along one of many parts of an array that data picks, such as the rows of a sparse matrix.

    for i in range(rows):
        for j in range(N):                                      # N is the length of all rows together.
            y[i] = where(j < count[i], y[i] + v[start[i] + j], y[i])

Such a loop is far shorter than its bound. It takes quadratic time if it loses its exit, and a temporary along it takes
quadratic memory if each row keeps a copy. It shows by a counter that is added to a start from data. Every loop that
ends at the same count, or at one that is computed from it, is a segment too.
"""

from collections.abc import Collection
from functools import lru_cache

from polysched.analysis.exits import conditions_of, exit_of, is_endless
from polysched.analysis.liveness import is_flag
from polysched.model.affine import from_function
from polysched.model.dtypes import BOOL, INT64
from polysched.model.expressions import (
    Apply,
    Checked,
    Element,
    Expression,
    IndexValue,
    loads_of,
    postorder,
    variables_of,
)
from polysched.model.state import State, memoized
from polysched.model.statements import Assign, Statement
from polysched.model.tree import Loop, Place, statement_names

# What lies between a counter and the subscript that it moves.
_OF_A_POSITION = ("add", "subtract", "multiply", "floor_divide", "remainder", "cast", "where", "minimum", "maximum")


@memoized
def is_segment(state: State, loop: Loop) -> bool:
    found = exit_of(state, loop) if _may_have_segments(state) else None
    if found is None or found.has_flag or len(found.loops) == 1:
        return False
    return is_endless(state, loop) or not _segment_counts(state, found.loops[0]).isdisjoint(_integers(found.test))


@memoized
def is_along_a_segment(state: State, array: str) -> bool:
    """Whether a segment fills the array, which so has room for all rows."""
    for statement, write in state.writes.get(array, ()):
        place, moving = state.places_of(statement.name)[0], variables_of(write.element) if write.element else set()
        if moving and any(is_segment(state, x) and iterators_of(state, place, x) & moving for x in place.loops):
            return True
    return False


@memoized
def iterators_of(state: State, place: Place, loop: Loop) -> frozenset[str]:
    """The iterators of a leaf that a loop around it moves with."""
    iterators = state.statements[place.leaf.statement].iterators
    moving = (from_function(value, iterators).variables for value in place.values([loop]))
    return frozenset(iterators).intersection(name for names in moving for name in names)


@memoized
def needs_exit(state: State, loop: Loop) -> bool:
    """Whether a loop has an exit, without which it may take far longer than the source's does."""
    bodies = (state.statements[leaf.statement].body for leaf in loop.contents.leaves)
    sets_a_flag = any(isinstance(body, Assign) and is_flag(state, body.target.array) for body in bodies)
    found = exit_of(state, loop) if sets_a_flag or _may_have_segments(state) else None
    return found is not None and (found.has_flag or is_endless(state, loop) or is_segment(state, loop))


@memoized
def _may_have_segments(state: State) -> bool:
    """This spares isl the loops of a program whose arrays only shrink."""
    return bool(state.sizes.unbounded) or any(map(_starts_and_counts, state.statements.values()))


@memoized
def _segment_counts(state: State, nest: Loop) -> frozenset[str]:
    """The starts and counts that a nest uses, or that any loop computes anew, and the integers made from those."""
    found = set().union(*(_starts_and_counts(state.statements[name]) for name in statement_names(nest)))
    anywhere = set().union(*map(_starts_and_counts, state.statements.values()))
    for place in state.places:
        body = state.statements[place.leaf.statement].body
        if not isinstance(body, Assign) or body.target.dtype != INT64:
            continue
        if (place.loops and body.target.array in anywhere) or not found.isdisjoint(_integers(body.value)):
            found.add(body.target.array)
    return frozenset(found)


@lru_cache(maxsize=4096)
def _starts_and_counts(statement: Statement) -> frozenset[str]:
    """Where a statement adds an iterator to a start from data: the arrays with that start, and with its count."""
    limits = []
    for condition in conditions_of(statement.body) if isinstance(statement.body, Assign) else ():
        match condition:
            case Apply(_, "less", (IndexValue(_, counter), count)) if counts := _integers(count):
                limits.append((counter.variables.intersection(statement.iterators), counts))
    found: set[str] = set()
    # A statement that does no harm in an idle iteration does not test its count.
    for iterators, counts in limits or [(frozenset(statement.iterators), set())]:
        if starts := _starts(statement, iterators, counts):
            found |= counts | starts
    return frozenset(found)


def _starts(statement: Statement, iterators: Collection[str], counts: set[str]) -> set[str]:
    """The arrays to which a subscript adds one of `iterators`. In `count - 1 - j` it only runs backwards."""
    subscripts = [part for access in statement.accesses if access.element for part in access.element.children]
    moves, starts = set[Expression](), set[Expression]()
    for node in postorder(subscripts):
        parts = () if isinstance(node, Element) else (node.value,) if isinstance(node, Checked) else node.children
        if isinstance(node, Apply) and node.operation not in _OF_A_POSITION:
            continue
        is_counter = isinstance(node, IndexValue) and not node.value.variables.isdisjoint(iterators)
        if is_counter or not moves.isdisjoint(parts):
            moves.add(node)
        if (isinstance(node, Element) and node.array not in counts) or not starts.isdisjoint(parts):
            starts.add(node)
        if isinstance(node, Apply) and node.operation == "add" and node in moves and node in starts:
            return _integers(node)
    return set()


def _integers(value: Expression) -> set[str]:
    return {load.array for load in loads_of(value) if load.dtype != BOOL}
