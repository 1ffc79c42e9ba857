"""Which temporaries are better computed where they are read."""

from collections.abc import Callable, Collection, Mapping
from math import inf, prod

from polysched.analysis.accesses import touch
from polysched.analysis.dependences import occurs
from polysched.analysis.folds import update_of
from polysched.analysis.liveness import users
from polysched.analysis.value_flow import GATHERED, sees_the_same
from polysched.errors import IllegalSchedule
from polysched.model.dtypes import HALVES, is_inexact
from polysched.model.expressions import Apply, Element, loads_of, postorder, substitute, variables_of
from polysched.model.index import index
from polysched.model.state import State
from polysched.model.statements import Assign, Body, Statement, read_of
from polysched.model.tree import shared_loops, statement_names
from polysched.passes.rewrites.inline import Inliner, Recomputation, takes_data
from polysched.polyhedra.sets import IN, OUT, SET, constant_bounds

# The operations that a step repeats to save a temporary, if it inlines by itself. Saved steps depend on this number.
SPARE_OPERATIONS = 96
FEW_REPEATS = 4
# Each reshape that is inlined into another multiplies the divisions in a subscript, and the time to simplify them.
MOST_DIVISIONS = 64

# Where one statement would be computed: each is a statement that stays, and the instance that it needs.
Evaluations = set[tuple[str, Recomputation]]
# Whether a statement would take too long at those.
Veto = Callable[[Statement, Evaluations], bool]


def producers(
    state: State,
    kept: Collection[str] = (),
    spare: int = SPARE_OPERATIONS,
    gathers: bool = False,
    is_dear: Veto | None = None,
) -> list[str]:
    """The temporaries that `inline` accepts together, and that take little arithmetic to compute again, but for `kept`.

    No statement repeats more than `spare` operations. With `gathers`, one may pick an element of each row by data.
    They are chosen from the last to the first, so that all that reads one has been decided.
    """
    chosen: set[str] = set()
    inliner = Inliner(state, chosen, gathers)
    evaluations: dict[str, Evaluations] = {}
    # For each statement that stays, the operations that it repeats.
    repeated: dict[str, float] = {}
    for name in reversed(statement_names(state.tree)):
        statement = state.statements[name]
        evaluations[name] = {(name, Recomputation(name, tuple(map(index, statement.iterators))))}
        if not _is_candidate(state, statement):
            continue
        array = statement.accesses[-1].array
        if array in kept or is_compared(state, array):
            continue
        chosen.add(array)
        calls = _evaluations(inliner, statement, evaluations)
        extra = _extra_work(state, calls, operations(statement.body))
        totals = {consumer: repeated.get(consumer, 0) + work for consumer, work in extra.items()}
        is_cheap = bool(calls) and max(totals.values()) <= spare and not (is_dear and is_dear(statement, calls))
        if is_cheap and all(_may_inline(state, *evaluation, chosen) for evaluation in sorted(calls, key=str)):
            evaluations[name] = calls
            repeated |= totals
        else:
            chosen.remove(array)
    return [name for name in state.arrays if name in chosen]


def _evaluations(inliner: Inliner, producer: Statement, known: Mapping[str, Evaluations]) -> Evaluations:
    """Those of `producer`, given those of its readers. Empty if it cannot be inlined, or only with long subscripts."""
    array, found = producer.accesses[-1].array, Evaluations()
    using = (inliner.state.statements[place.leaf.statement] for place in users(inliner.state, array))
    for reader in (statement for statement in using if statement is not producer):
        try:
            reads = [read for read in inliner.reads(reader) if read.array == array]
            calls = [inliner.producer(reader, read) for read in reads if reader.name in known]
        except IllegalSchedule:
            return set()
        if not all(_picks_few(inliner.state, reader, read, known) for read in reads if read.children):
            return set()
        for consumer, outer in known.get(reader.name, ()):
            found.update((consumer, outer.then(call, reader.iterators)) for call in calls)
    for _, call in (one for one in found if any(GATHERED in at.variables for at in one[1].point)):
        body = producer.substituted(dict(zip(producer.iterators, call.point, strict=True))).body
        if not isinstance(body, Assign) or not takes_data(body.value):
            return set()
    return set() if any(_divisions(call) > MOST_DIVISIONS for _, call in found) else found


def _picks_few(state: State, reader: Statement, read: Element, known: Mapping[str, Evaluations]) -> bool:
    """Whether a statement that stays takes fewer axes than `read` has, by data from an argument."""
    stays = {consumer for consumer, _ in known.get(reader.name, ())} == {reader.name}
    are_given = all(state.arrays[load.array].role == "argument" for data in read.children for load in loads_of(data))
    return stays and are_given and len(_moving(reader)) < len(read.subscripts)


def rounded_factors(state: State) -> set[str]:
    """The halves that a fold or a finished kernel leaves, and that a product reads many times.

    Inlined, they would be stored as the sums' floats: twice the bytes, which no copy can hand to the tensor cores.
    """
    found, order = set[str](), list(state.arrays)

    def is_rounded_sum(array: str) -> bool:
        """Through any copies."""
        writers = [writer for writer, _ in state.writes.get(array, ())]
        if state.arrays[array].dtype not in HALVES:
            is_mapped = any(loop.binding for x in writers for loop in state.places_of(x.name)[0].loops)
            return is_mapped or any(update_of(writer.body) for writer in writers)
        match [writer.body.value for writer in writers if isinstance(writer.body, Assign)]:
            case [Element() as source] | [Apply(_, "cast", (Element() as source,))]:
                return order.index(source.array) < order.index(array) and is_rounded_sum(source.array)
        return False

    for update in filter(None, (update_of(statement.body) for statement in state.statements.values())):
        kept = variables_of(update.target)
        for load in (load for load in loads_of(update.term) if load.dtype in HALVES):
            moving = variables_of(load)
            if moving - kept and kept - moving and is_rounded_sum(load.array):
                found.add(load.array)
    return found


def is_compared(state: State, array: str) -> bool:
    """Whether a computed float is tested for equality, as argmax does.

    With `fastmath`, which `compile` may turn on later, two computations of it might round two ways.
    """
    writer, *readers = (state.statements[place.leaf.statement] for place in users(state, array))
    reads_temporary = any(state.arrays[read.array].role == "temporary" for read in writer.accesses[:-1])
    computed = operations(writer.body) > 1 or reads_temporary
    if len(readers) < 2 or not computed or not is_inexact(state.arrays[array].dtype):
        return False
    nodes = postorder(reader.body.value for reader in readers if isinstance(reader.body, Assign))
    tested = postorder(node for node in nodes if isinstance(node, Apply) and node.operation == "equal")
    return any(isinstance(node, Element) and node.array == array for node in tested)


def _is_candidate(state: State, statement: Statement) -> bool:
    """The only statement that writes a temporary, in no bound loop, and ahead of all that reads it."""
    if not isinstance(statement.body, Assign):
        return False
    array = state.arrays[statement.body.target.array]
    if array.role != "temporary" or len(state.writes[array.name]) > 1:
        return False
    if any(access.array == array.name and not access.writes for access in statement.accesses):
        return False
    first = users(state, array.name)[0]
    return first.leaf.statement == statement.name and not any(loop.binding for loop in first.loops)


def operations(body: Body) -> int:
    nodes = postorder([body.value] if isinstance(body, Assign) else [])
    return sum(isinstance(node, Apply) and node.operation != "cast" for node in nodes)


def _divisions(call: Recomputation) -> int:
    return sum(part.operator in ("div", "mod") for value in call.point for part in value.calls())


def _extra_work(state: State, calls: Evaluations, cost: int) -> dict[str, float]:
    """The operations that each consumer would repeat. Inside a reduction, reuse multiplies them by its length."""
    extra: dict[str, float] = {}
    for name, call in calls:
        consumer = state.statements[name]
        extra[name] = extra[name] + cost + 1 if name in extra else 0
        used = {variable for value in call.point for variable in value.variables}
        if cost and (unused := _moving(consumer) - used) and _accumulates(state, consumer):
            extra[name] += cost * (_repeats(consumer, unused) - 1)
    return extra


def _repeats(statement: Statement, iterators: set[str]) -> float:
    """The values that they take together, if those are as few as the coordinates of a point. Else, too many."""
    bounds = (constant_bounds(statement.domain, statement.iterators.index(name)) for name in iterators)
    count = prod(inf if low is None or high is None else high - low + 1 for low, high in bounds)
    return count if count <= FEW_REPEATS else inf


def _may_inline(state: State, name: str, call: Recomputation, inlined: Collection[str]) -> bool:
    consumer = state.statements[name]
    return _stays_parallel(state, consumer, call) and _reads_the_same(state, consumer, call, inlined)


def _stays_parallel(state: State, consumer: Statement, call: Recomputation) -> bool:
    """In `a[:-1] = a[1:]` only the copy lets the elements move at once, though in order they would not need it."""
    producer, write = state.statements[call.statement], consumer.accesses[-1]
    point, array = dict(zip(producer.iterators, call.point, strict=True)), state.arrays[write.array]
    subscripts = write.element.indices if write.element else []
    for read in (a.element for a in producer.accesses if a.element and a.array == write.array):
        if (moved := substitute(read, point)) is write.element:
            continue
        # { reader -> writer }, among the consumer's instances
        pairs = touch(consumer, read_of(moved), array).relation
        pairs = pairs.apply_range(touch(consumer, write, array).relation.reverse())
        around = shared_loops(*(state.places_of(one.name)[0] for one in (producer, consumer)))
        for n, iterator in enumerate(consumer.iterators[: len(around)]):
            if not any(iterator in subscript.variables for subscript in subscripts):
                pairs = pairs.equate(IN, n, OUT, n)
        if occurs(state, pairs):
            return False
    return True


def _reads_the_same(state: State, consumer: Statement, call: Recomputation, inlined: Collection[str]) -> bool:
    """Whether nothing overwrites what the producer reads before `consumer` runs. Else the verifier would refuse."""
    producer, nests = state.statements[call.statement], state.nests
    first, last = nests[producer.name][0], nests[consumer.name][-1]
    for read in (access for access in producer.accesses if not access.writes and access.array not in inlined):
        writes = state.writes.get(state.arrays[read.array].storage, ())
        if not any(first <= n <= last for writer, _ in writes for n in nests[writer.name]):
            continue
        is_affine = read.element is not None and all(value.is_affine for value in (*call.point, call.guard))
        if not is_affine or not sees_the_same(state, consumer, producer, call.point, call.guard, read):
            return False
    return True


def _moving(statement: Statement) -> set[str]:
    """The iterators that take more than one value."""
    fixed = (statement.domain.plain_get_val_if_fixed(SET, n).is_int() for n in range(len(statement.iterators)))
    return {name for name, is_fixed in zip(statement.iterators, fixed, strict=True) if not is_fixed}


def _accumulates(state: State, statement: Statement) -> bool:
    write = statement.accesses[-1]
    return not touch(statement, write, state.arrays[write.array]).relation.is_injective()
