"""Run neighbouring nests of one shape in one kernel. Some first take their neighbour's order, or move next to it."""

from collections.abc import Iterator
from itertools import groupby, pairwise, product

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.contractions import contraction
from polysched.analysis.spans import Span, loop_spans
from polysched.auto.nests import Nest, accesses_under, arrays_under, nests
from polysched.auto.parallelism import fusion_conflicts
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.model.index import ONE, ZERO, Index
from polysched.model.state import State
from polysched.model.tree import Loop, Node, Sequence, parts_of
from polysched.passes.loops.move import parent

# Each array takes registers for its address and its values, and each statement adds to the time to compile.
MOST_ARRAYS = 24
MOST_NESTS = 32

# How an access goes through its array: its slope along each loop of a nest, and that loop's span.
Traversal = tuple[tuple[Index | None, Span], ...]


def siblings(plan: Plan) -> Iterator[tuple[Nest, Nest]]:
    """Each elementwise nest, after its neighbour of the same depth if that is elementwise too, or a contraction."""
    for first, second in pairwise(nests(plan.state)):
        are_alike = first.around == second.around and 1 < len(first.spatial) == len(second.spatial)
        if are_alike and second.is_innermost and (first.is_innermost or _is_contraction(plan.state, first)):
            yield first, second


def _is_contraction(state: State, nest: Nest) -> bool:
    return contraction(state, state.loop(nest.top), nest.spatial) is not None


def align_siblings(plan: Plan, pair: tuple[Nest, Nest]) -> Candidates:
    """Where both go over one array in different orders, the second takes the order of the first.

    They can then be fused, and read the array once. A result in the other order leaves by a shared tile, or after a
    contraction from the registers that hold its sums.
    """
    state = plan.state
    first, second = (tuple(name for name in state.loops if name in nest.spatial) for nest in pair)  # As they are now.
    orders = []
    for (array, wanted), (other, found) in product(_traversals(state, first), _traversals(state, second)):
        if array == other and len(set(wanted)) == len(wanted) and set(wanted) == set(found):
            orders.append(tuple(second[found.index(axis)] for axis in wanted))
    # A tile has two sides, so it cannot serve a third fast axis.
    taken = _fast_axes(state, first) if pair[0].is_innermost else set()
    fitting = (order for order in orders if len(taken | _fast_axes(state, order)) <= 2)
    if second not in orders and (order := next(fitting, None)):
        why = "In the order of the nest before, this one can share its loads."
        yield Candidate(f"Loop {second[0]} shares no loads with {first[0]}", Plan.take, "reorder", *order, why=why)


def _fast_axes(state: State, order: tuple[str, ...]) -> set[int]:
    """The positions of the loops along which some access is contiguous."""
    patterns = (access_patterns(state, state.loop(name)) for name in order)
    return {position for position, along in enumerate(patterns) if any(pattern.is_contiguous for pattern in along)}


def _traversals(state: State, nest: tuple[str, ...]) -> Iterator[tuple[str, Traversal]]:
    """The array and the traversal of each access that moves along every loop of the nest."""
    loops = [state.loop(name) for name in nest]
    spans = [loop_spans(state, loop)[-1] for loop in loops]
    for patterns in zip(*(access_patterns(state, loop) for loop in loops), strict=True):
        traversal = tuple(zip((pattern.slope for pattern in patterns), spans, strict=True))
        if all(slope not in (None, ZERO) or span.extent == ONE for slope, span in traversal):
            yield patterns[0].array.name, traversal


def fills(state: State) -> Iterator[tuple[Loop, Loop]]:
    """Each outermost nest that reads nothing, with the next nest that uses its array, if others stand between them."""
    waiting: dict[str, tuple[int, Node]] = {}
    for position, child in enumerate(parts_of(state.tree)):
        accesses = accesses_under(state, child)
        for array in dict.fromkeys(access.array for access in accesses):
            start, fill = waiting.pop(array, (position, child))
            if start < position - 1 and isinstance(fill, Loop) and isinstance(child, Loop):
                yield fill, child
        if len(accesses) == 1:
            waiting[accesses[0].array] = position, child


def move_fill(_: Plan, pair: tuple[Loop, Loop]) -> Candidates:
    fill, user = (loop.name for loop in pair)
    why = "Next to the nest that first uses its array, a fill can be fused."
    yield Candidate(f"Loop {fill} is a kernel of its own", Plan.take, "move", fill, before=user, why=why)


def fusible_nests(plan: Plan) -> Iterator[list[Nest]]:
    """Runs of neighbours whose parallel loops match, and stay parallel together."""
    state, by_parent = plan.state, dict[Node | None, dict[Node, Nest]]()
    for nest in nests(state):
        by_parent.setdefault(parent(state, state.loop(nest.top)), {})[state.loop(nest.top)] = nest
    for sequence, found in by_parent.items():
        if isinstance(sequence, Sequence) and len(found) > 1:
            for _, members in groupby(map(found.get, sequence.children), lambda nest: _shape(state, nest)):
                run = [nest for nest in members if nest]
                for start in range(0, len(run), MOST_NESTS):
                    yield from _cut(state, run[start : start + MOST_NESTS])


def fuse_nests(_: Plan, group: list[Nest]) -> Candidates:
    if len(group) > 1:
        yield Candidate(f"Loops {', '.join(nest.top for nest in group)} are not fused", _fuse, group)


def _fuse(plan: Plan, group: list[Nest]) -> None:
    for names in zip(*(nest.spatial for nest in group), strict=True):
        plan.take("fuse", *names, why="These loops match and stay parallel together, which saves launches and traffic.")


def _shape(state: State, nest: Nest | None) -> list[Span] | None:
    return [span for name in nest.spatial for span in loop_spans(state, state.loop(name))] if nest else None


def _cut(state: State, run: list[Nest]) -> Iterator[list[Nest]]:
    """The run in pieces, each as long as it can be."""
    starts = [n for n in range(len(run)) if n == 0 or _conflicts(state, run[n - 1 : n + 1])]
    for start, end in pairwise([*starts, len(run)]):
        yield from _cut_further(state, run[start:end])


def _cut_further(state: State, run: list[Nest]) -> Iterator[list[Nest]]:
    """Neighbours in `run` can be fused, but those further apart may still keep one another out."""
    conflicts = _conflicts(state, run) if len(run) > 2 else set()
    start, arrays = 0, set[str]()
    for position, nest in enumerate(run):
        used = arrays_under(state, state.loop(nest.top))
        if len(arrays | used) > MOST_ARRAYS or any({other, position} in conflicts for other in range(start, position)):
            yield run[start:position]
            start, arrays = position, set()
        arrays |= used
    yield run[start:]


def _conflicts(state: State, run: list[Nest]) -> set[frozenset[int]]:
    bands = [[state.loop(name) for name in nest.spatial] for nest in run]
    return fusion_conflicts(state, bands, [state.loop(name) for name in run[0].around])
