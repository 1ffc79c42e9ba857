"""Runs of neighbouring nests that are independent copies of one another, as a list comprehension leaves them.

    a = (labels == 0).sum()
    b = (labels == 1).sum()         3 copies of 1 nest, which count from 0 by 1, with the family (a, b, c)
    c = (labels == 2).sum()

Each number of the form moves by a fixed step from one copy to the next. In each place the copies have one array, or
each a temporary of its own. Those are a family, and can be stacked in one array.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import islpy as isl

from polysched.analysis.accesses import touch
from polysched.analysis.dependences import occurs
from polysched.analysis.forms import Form, form_of
from polysched.model.arrays import Array
from polysched.model.state import State
from polysched.model.tree import Loop, Node, Place, children
from polysched.model.tree import Sequence as InOrder
from polysched.polyhedra.sets import agreeing

Family = tuple[str, ...]

# Longer copies are layers, which depend on one another.
_MOST_NESTS = 48


@dataclass(frozen=True)
class Run:
    """Each of the `copies` is a list of nests, and all lie in the loops `around`."""

    copies: Sequence[Sequence[Node]]
    around: tuple[Loop, ...]
    families: frozenset[Family]


def runs(state: State, fewest: int) -> Iterator[Run]:
    """Those of a plain tree that have at least `fewest` copies. Of two that overlap, the earlier or the outer."""

    def under(node: Node, around: tuple[Loop, ...]) -> Iterator[Run]:
        nests, inside = children(node), (*around, node) if isinstance(node, Loop) else around
        kinds: dict[Hashable, int] = {}
        enough = isinstance(node, InOrder) and len(nests) >= fewest
        shapes = [kinds.setdefault(form_of(state, x, inside).shape, len(kinds)) for x in nests] if enough else []
        start = 0
        while start < len(nests):
            found = (run_at(state, nests[start:], inside, length) for length in _periods(shapes, start, fewest))
            if run := next((run for run in found if run and len(run.copies) >= fewest), None):
                yield run
                start += sum(map(len, run.copies))
            else:
                yield from under(nests[start], inside)
                start += 1

    return under(state.tree, ())


def _periods(shapes: list[int], start: int, fewest: int) -> Iterator[int]:
    for length in range(1, min(_MOST_NESTS, (len(shapes) - start) // fewest) + 1):
        end = start + length * fewest
        if shapes[start + length] == shapes[start] and shapes[start + length : end] == shapes[start : end - length]:
            yield length


def run_at(state: State, nests: Sequence[Node], around: tuple[Loop, ...], length: int) -> Run | None:
    """The longest run of two or more copies of `length` nests with which `nests` begin."""
    # Most that are no copies show it in their first few nests.
    pairs = zip(nests[:length], nests[length : 2 * length], strict=False)
    if not all(_follows(state, [form_of(state, a, around)], form_of(state, b, around), {}) for a, b in pairs):
        return None
    copies = [nests[start : start + length] for start in range(0, len(nests) - length + 1, length)]
    forms: list[Form] = []
    owners: dict[str, tuple[int, str]] = {}
    for copy in copies:
        form = _joined([form_of(state, nest, around) for nest in copy])
        if forms and not _follows(state, forms, form, owners):
            break
        if len(forms) == 1 and any(_meet(state, copies[0], copy, around, x) for x in form.written & forms[0].written):
            break
        forms.append(form)
    if len(forms) < 2:
        return None
    places = zip(*(form.arrays for form in forms), strict=True)
    return Run(copies[: len(forms)], around, frozenset(names for names in places if names[0] != names[1]))


def _joined(forms: Sequence[Form]) -> Form:
    arrays = tuple(name for form in forms for name in form.arrays)
    numbers = tuple(number for form in forms for number in form.numbers)
    written = frozenset(name for form in forms for name in form.written)
    return Form(tuple(form.shape for form in forms), arrays, numbers, written)


def _follows(state: State, earlier: Sequence[Form], form: Form, owners: dict[str, tuple[int, str]]) -> bool:
    """Whether `form` can be the next copy. `owners` gathers each array's copy, and the first of its family."""
    first, second, number = earlier[0], [*earlier, form][1], len(earlier)
    if form.shape != first.shape:
        return False
    if any(n != a + number * (b - a) for a, b, n in zip(first.numbers, second.numbers, form.numbers, strict=True)):
        return False
    members: dict[str, str] = {}
    for head, following, name in zip(first.arrays, second.arrays, form.arrays, strict=True):
        if members.setdefault(head, name) != name or (head == following) != (head == name):
            return False
        if owners.setdefault(head, (0, head)) != (0, head):
            return False
        if head != name:
            is_own = owners.setdefault(name, (number, head)) == (number, head)
            if not is_own or not _stack(state.arrays[head], state.arrays[name]):
                return False
    return all(state.arrays[name].overlap is None for name in form.written)


def _stack(first: Array, other: Array) -> bool:
    return first.role == "temporary" and replace(other, name=first.name) == first


def _meet(state: State, first: Sequence[Node], second: Sequence[Node], around: tuple[Loop, ...], array: str) -> bool:
    """Whether one of two copies writes an element of `array` that the other touches in the same iteration."""

    def touches(copy: Sequence[Node]) -> Iterator[tuple[Place, bool, isl.Map]]:
        for place in (place for nest in copy for place in state.places_under(nest)):
            statement = state.statements[place.leaf.statement]
            for access in (access for access in statement.accesses if access.array == array):
                yield place, access.writes, touch(statement, access, state.arrays[array]).relation

    for (early, writes, one), (late, also_writes, other) in product(touches(first), touches(second)):
        if writes or also_writes:
            values = zip(early.values(around), late.values(around), strict=True)
            if occurs(state, agreeing(one.apply_range(other.reverse()), values)):
                return True
    return False
