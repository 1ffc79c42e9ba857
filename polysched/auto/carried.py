"""Free a long loop whose iterations pass no value on: they overwrite what others read, or they only accumulate."""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from math import prod

from polysched.analysis.accumulation import accumulation, accumulators, scatters
from polysched.analysis.dependences import edges, is_parallel, occurs
from polysched.analysis.folds import Update
from polysched.auto.gpu.geometry import ceiling_power
from polysched.auto.nests import extent_of
from polysched.auto.plan import UNKNOWN_EXTENT, Plan
from polysched.auto.units import carried_by, unit_at
from polysched.errors import IllegalSchedule
from polysched.model.index import Index
from polysched.model.state import State
from polysched.model.tree import Loop, Place, chain, loops, statement_names
from polysched.passes.loops.assume import extent_in_sizes
from polysched.passes.loops.flatten import flatten
from polysched.passes.loops.move import parent
from polysched.process.libraries import nx

# The dependences of more statements than this take long to follow, and are seldom all of one kind.
MOST_STATEMENTS = 24
# So few iterations are done before another kernel would be launched.
SHORTEST = 64
# With this many threads beside a serial loop, further ones do not repay a copy or an array of partial results.
BUSY_THREADS = 1 << 15
# A sum for each iteration is worth its memory only where fewer threads than this would be at work.
FEW_THREADS = 256
# The partial results of all chunks are to stay in the cache, unless that leaves too few chunks.
CACHE_BYTES, FEW_CHUNKS = 16 << 20, 256
# A chunk has at least so many terms, and at most so many bins for each. Fewer chunks than the last gain nothing.
LEAST_CHUNK, MOST_BINS_A_TERM, LEAST_CHUNKS = 16, 8, 4


def preserve_old_values(plan: Plan) -> None:
    """Copy what a loop overwrites, where only that makes its iterations wait, as in a product in place."""
    for loop in _plain_loops(plan):
        name, waits = loop.name, _reads_elsewhere(plan.state, loop) and is_starved(plan, [loop])
        if waits and (arrays := _overwritten(plan.state, loop)):
            with plan.trying(f"Loop {name} reads in place what it overwrites"):
                for array in arrays:
                    why = f"With the old values of {array} in a copy, no iteration of {name} waits for another."
                    plan.take("preserve", array, name, why=why)
                if not is_parallel(plan.state, plan.state.loop(name)):
                    raise IllegalSchedule("one of its reads sees both old values and new ones")


def split_scatters(plan: Plan) -> None:
    """Give each chunk of a loop such as a histogram's an array of partial results. One thread then takes the chunk."""
    for loop in _plain_loops(plan):
        if (updates := scatters(plan.state, loop)) and only_accumulates(plan, loop, updates.values()):
            serial = [*takewhile(lambda inner: not is_parallel(plan.state, inner), chain(loop))]
            if serial and is_starved(plan, serial):
                with plan.trying(f"The updates of {next(iter(updates.values())).target.array} stay serial"):
                    _split_scatter(plan, serial, updates)


def split_outer_sums(plan: Plan) -> None:
    """Give each iteration of a loop a sum of its own, where the loops that fold the terms are no one rectangle."""
    for loop in _plain_loops(plan):
        state = plan.state
        if len(loop.contents.loops) == 1 or not accumulators(state, loop) or not is_starved(plan, [loop], FEW_THREADS):
            continue
        if only_accumulates(plan, loop, ()) and not (unit_at(state, loop, True) and _is_rectangle(state, loop)):
            why = f"Each iteration of {loop.name} folds its own terms, and another kernel folds their results."
            plan.attempt("split_reduction", loop.name, 1, why=why)


def _plain_loops(plan: Plan) -> Iterator[Loop]:
    """Outermost first, each as it is when its turn comes."""
    for name in list(plan.state.loops):
        loop = plan.state.loops.get(name)
        if loop and len(loop.dims) == 1 and len(loop.contents.leaves) <= MOST_STATEMENTS:
            around = plan.state.places_under(loop)[0].loops_above(loop)
            if loop.contents.bindings == {None} and not any(outer.binding for outer in around):
                yield loop


def is_starved(plan: Plan, serial: list[Loop], busy: int = BUSY_THREADS) -> bool:
    """Whether the `serial` loops are long, and the other loops of their deepest statement make too few threads."""

    def count(some: Iterable[Loop]) -> int:
        return prod(plan.estimate(extent_of(plan.state, [loop.name]), UNKNOWN_EXTENT) for loop in some)

    deepest = max((place.loops for place in plan.state.places_under(serial[-1])), key=len)
    if count(serial) < SHORTEST or is_parallel(plan.state, serial[0]):
        return False
    return count(loop for loop in deepest if is_parallel(plan.state, loop)) < busy


def _reads_elsewhere(state: State, loop: Loop) -> bool:
    """Whether the loop reads of an array that it writes another element than those. This spares isl most loops."""
    accesses = [access for name in statement_names(loop) for access in state.statements[name].accesses]
    stores = {(access.array, access.element) for access in accesses if access.writes}
    written = {array for array, _ in stores}
    return any(access.array in written and (access.array, access.element) not in stores for access in accesses)


def _overwritten(state: State, loop: Loop) -> list[str]:
    """The arrays to copy. There are none if the loop passes a value on, or if distributing it would be enough."""
    found = []
    for edge in carried_by(state, [loop]):
        if edge.dependence.kind != "anti":
            return []
        found.append(edge)
    outer = state.places_under(loop)[0].loops_above(loop)
    links = (edge for edge in edges(state, state.places_under(loop)) if occurs(state, edge.within(outer)))
    graph = nx.DiGraph([(edge.source, edge.sink) for edge in links])
    cyclic = any(nx.has_path(graph, edge.sink, edge.source) for edge in found)
    return list(dict.fromkeys(edge.dependence.storage for edge in found if cyclic))


def only_accumulates(plan: Plan, loop: Loop, scattered: Iterable[Update]) -> bool:
    """Whether the loop carries nothing but sums whose terms may be reordered, and whose running values nobody reads."""
    sums = {array: accumulation(plan.state, loop, array) for array in accumulators(plan.state, loop)}
    operators = {array: one.operator for array, one in sums.items() if not one.readers}
    operators |= {update.target.array: update.operator for update in scattered}
    free = [array for array, operator in operators.items() if plan.reassociate or not operator.rounds]
    return not any(carried_by(plan.state, [loop], free))


def _is_rectangle(state: State, loop: Loop) -> bool:
    try:
        return len(nest := chain(loop)) == 1 or bool(flatten(state, *(inner.name for inner in nest)))
    except IllegalSchedule:
        return False


def _split_scatter(plan: Plan, serial: list[Loop], updates: dict[Place, Update]) -> None:
    """A chunk has about as many terms as it has bins, so that the partial results take no more room than the terms."""
    targets = [(plan.state.arrays[update.target.array], update.target.subscripts) for update in updates.values()]
    shapes = [
        [n for n, at in zip(array.shape, own, strict=True) if not isinstance(at, Index)] for array, own in targets
    ]
    if not all(plan.knows(extent) for shape in shapes for extent in shape):
        raise IllegalSchedule("with no example of its extents, copies of it could take any amount of memory")
    names, first = [loop.name for loop in serial], statement_names(serial[0])[0]
    joined = plan.new_name("*".join(names), names)
    flat = len(names) > 1 and not plan.attempt("flatten", *names, why="A chunk may then end anywhere in a row.")
    name = joined if flat else names[0]

    length = plan.estimate(extent_of(plan.state, [name]))
    bins = max(prod(map(plan.estimate, shape)) for shape in shapes)
    each = sum(
        prod(plan.estimate(n, UNKNOWN_EXTENT) for n in array.shape) * array.dtype.itemsize for array, _ in targets
    )
    chunks = max(min(length // bins, CACHE_BYTES // each), FEW_CHUNKS)
    size = ceiling_power(max(length // chunks, bins // MOST_BINS_A_TERM, LEAST_CHUNK))
    if length < LEAST_CHUNKS * size:
        raise IllegalSchedule("it has too many elements for its terms to repay copies of it")
    old = plan.state
    plan.take(
        "split_reduction", name, size, why="Each chunk updates a copy of its own, and the copies are then folded."
    )
    chunk = parent(plan.state, parent(plan.state, plan.state.loop(name)) or plan.state.tree)
    assert isinstance(chunk, Loop)
    for loop in [loop.name for loop in loops(chunk.child) if loop.name not in old.loops]:
        extent = extent_in_sizes(plan.state, loop)
        if not extent.is_constant and any(extent.variables & n.variables for shape in shapes for n in shape):
            why = "With more bins than this, the copies would take too much memory."
            plan.take("assume", loop, most=2 * ceiling_power(plan.estimate(extent)), why=why)
    plan.take("distribute", chunk.name, before=[first], why="All threads clear the copies, in a kernel of its own.")
