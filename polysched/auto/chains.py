"""Bring a chain of folds into one pass. Each target decides whether that pays, picks its tiles, and maps the result.

for prospect in prospects(plan.state):
    if (ready := prepared(plan, prospect)) and it pays:
        fused = fuse_chain(plan, ready, size=64)
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

from polysched.analysis.chains.prospects import Prospect
from polysched.analysis.chains.reading import COLUMN, Chain
from polysched.analysis.chains.repairs import Summary
from polysched.analysis.contractions import loops_of
from polysched.analysis.liveness import users
from polysched.analysis.spans import in_loops, loop_spans, outer_names
from polysched.auto.plan import Plan, cause, recognised
from polysched.cost.workload import UNKNOWN_EXTENT
from polysched.errors import IllegalSchedule
from polysched.model.expressions import loads_of, substitute
from polysched.model.index import ONE
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, Place, chain, shared_loops
from polysched.passes.rewrites.shared.producers import producers, rounded_factors


@dataclass(frozen=True)
class Ready:
    """A chain that `fuse_folds` accepts after the steps of `fork`. Its extents are those of the example."""

    fork: Plan
    statements: list[str]
    summary: Summary

    @property
    def chain(self) -> Chain:
        return self.summary.chain

    def extent(self, axis: str, unknown: int = UNKNOWN_EXTENT) -> int:
        return self.fork.estimate(self.chain.extents[axis], unknown)

    @property
    def rows(self) -> list[int]:
        """The extent of each axis of rows, outermost first."""
        return [self.extent(name) for name in self.chain.rows]

    @property
    def columns(self) -> int:
        return self.extent(COLUMN)

    @property
    def depths(self) -> list[int]:
        """The terms in an element of each table."""
        return [prod(map(self.extent, self.chain.own_axes(link.main))) for link in self.chain.tables]

    @property
    def widths(self) -> list[int]:
        """The results in a row, for each fold that has several."""
        own = (self.chain.own_axes(link.main) for link in self.chain.folds)
        return [prod(map(self.extent, axes)) for axes in own if axes]


@dataclass(frozen=True)
class Fused:
    """The loops of the pass: a perfect nest of `rows` and any `chunk`, with the loop over the `tile`s inside.

    `join` are the rows of the nest that joins the chunks.
    """

    rows: Sequence[str]
    chunk: str | None
    tile: str
    join: Sequence[str]


def prepared(plan: Plan, prospect: Prospect) -> Ready | None:
    """As much of the prospect as is a chain. If a table has to be stored after all, `plan.boundaries` says why."""
    reason, ready = "", None
    for part in _parts(prospect):
        fork = plan.fork()
        try:
            _prepare(fork, part)
            ready = Ready(fork, part.statements, Summary(Chain(fork.state, part.statements)))
        except IllegalSchedule as error:
            reason = reason or cause(error).removeprefix("the schedule ").rstrip(".")
            continue
        if part.tables or not prospect.tables:
            return ready
        break
    for table in prospect.tables:
        array = plan.state.statements[table.statement].accesses[-1].array
        plan.boundaries.setdefault(array, f"fuse_folds {reason}")
    return ready


def _parts(prospect: Prospect) -> Iterator[Prospect]:
    """The whole, and then with less: one fold or table, which may be of another kind, or the tables and later folds."""
    folds, tables = prospect.folds, prospect.tables
    yield prospect
    parts = [replace(prospect, folds=folds[1:]), replace(prospect, folds=folds[:-1])]
    parts += [replace(prospect, tables=(table,)) for table in tables[: 2 * (len(tables) > 1)]]
    parts += [replace(prospect, tables=(), folds=folds[:count]) for count in range(len(folds) - (not tables), 1, -1)]
    yield from (part for part in dict.fromkeys(parts) if len(part.folds) > (not part.tables))


def _prepare(plan: Plan, prospect: Prospect) -> None:
    """Give each fold one loop of columns, and let it read the others' results directly."""
    places = [plan.state.places_of(name)[0] for name in prospect.statements]
    axes = {loop for fold in prospect.folds for loop in (*fold.kept, *fold.summed)}
    for loop in reversed(shared_loops(*places)):
        if loop.name not in axes or not _distributed(plan, loop.name):
            break

    between = prospect.between
    wanted = between | _cheap_operands(plan.state, prospect, between)
    if arrays := [name for name in plan.state.arrays if name in wanted]:
        plan.take("inline", *arrays, why="Each fold of a chain computes its terms from the results of the others.")
    for fold in (fold for fold in prospect.folds if len(fold.summed) > 1):
        (place,) = plan.state.places_of(fold.statement)
        own = [loop.name for loop in place.loops if len(loop.contents.leaves) == 1]
        target = plan.state.statements[fold.statement].accesses[-1].element
        kept = loops_of(plan.state, place, target) if target else ()
        plan.take("flatten", *(name for name in own if name not in kept), why="The columns are counted by one loop.")


def _distributed(plan: Plan, loop: str) -> bool:
    """Give each statement of the chain a copy of a loop over its rows or columns, if that is legal."""
    return recognised(plan.take, "distribute", loop, why="Each fold of a chain gets loops of its own.") is not None


def _cheap_operands(state: State, prospect: Prospect, between: set[str]) -> set[str]:
    """Those that other strategies may have left stored, to keep them on chip between the folds."""
    cheap, found = set(producers(state, rounded_factors(state))), set[str]()
    stack = [*prospect.statements, *(writer.name for name in between for writer, _ in state.writes[name])]
    while stack:
        for name in {access.array for access in state.statements[stack.pop()].accesses} & cheap - found:
            found.add(name)
            stack += [writer.name for writer, _ in state.writes[name]]
    return found


def fuse_chain(plan: Plan, ready: Ready, size: int, chunk: int | None = None, rows: int = 1) -> Fused:
    """Take `fuse_folds` with these options, and bring in the elementwise statements that read its results."""
    plan.follow(ready.fork.fork())
    why = "The folds share one pass over the columns, and repair their sums as they go."
    made = plan.take("fuse_folds", *ready.statements, size=size, chunk=chunk, rows=rows, why=why)
    fused = Fused(made["row"], next(iter(made["chunk"]), None), made["tile"][0], made["join"])
    last = fused.rows if chunk is None else fused.join
    results = [link.target.array for link in ready.chain.folds]
    while last and results:
        for place in users(plan.state, array := results.pop(0)):
            fork = plan.fork()
            try:
                if written := _join_reader(fork, place.leaf.statement, array, last):
                    plan.follow(fork)
                    results.append(written)
            except IllegalSchedule:
                continue  # It needs something that comes later, and keeps its nest.
    return fused


def _join_reader(plan: Plan, statement: str, array: str, rows: Sequence[str]) -> str | None:
    """If a nest has only this statement, once for each element of `array`, fuse it. Returns the array it writes."""
    state = plan.state
    (reader, *others), top = state.places_of(statement), state.loop(rows[0])
    writers = [place for place in users(state, array) if place.is_under(top)]
    body, depth = state.statements[statement].body, len(writers[0].loops_above(top))
    own = reader.loops[depth:]
    if others or not own or not isinstance(body, Assign) or not isinstance(chain(own[0])[-1].child, Leaf):
        return None
    writer = next(x for x in reversed(writers) if state.statements[x.leaf.statement].accesses[-1].array == array)
    if (pairs := _paired_loops(state, writer, reader, array, depth)) is None:
        return None
    order = [*pairs.values(), *(loop.name for loop in own if loop.name not in pairs.values())]
    if order != [loop.name for loop in own]:
        plan.take("reorder", *order, why=f"{statement} takes the order of the results that it reads.")
    for name, other in pairs.items():
        plan.take("fuse", name, other, why=f"{statement} finds its operand where that is computed.")
    return body.target.array


def _paired_loops(state: State, writer: Place, reader: Place, array: str, depth: int) -> dict[str, str] | None:
    """The reader's loop for each of the writer's, from `depth` on, if they go over the same elements of the array."""
    bodies = [state.statements[place.leaf.statement].body for place in (writer, reader)]
    assert isinstance(bodies[0], Assign) and isinstance(bodies[1], Assign)
    reads = [load for load in loads_of(bodies[1].value) if load.array == array]
    if len(reads) != 1 or reads[0].children or bodies[1].target in loads_of(bodies[1].value):
        return None
    written, read = substitute(bodies[0].target, in_loops(state, writer)), substitute(reads[0], in_loops(state, reader))
    at = {mine.atom: theirs.atom for mine, theirs in zip(written.indices, read.indices, strict=True)}
    theirs = {outer_names([loop])[0]: loop for loop in _long(state, reader.loops[depth:])}
    pairs = {loop: theirs.get(str(at.get(outer_names([loop])[0]))) for loop in _long(state, writer.loops[depth:])}
    if len(set(pairs.values())) != len(theirs):
        return None
    if any(other is None or loop_spans(state, loop) != loop_spans(state, other) for loop, other in pairs.items()):
        return None
    return {loop.name: other.name for loop, other in pairs.items() if other}


def _long(state: State, loops: Sequence[Loop]) -> list[Loop]:
    return [loop for loop in loops if any(span.extent != ONE for span in loop_spans(state, loop))]
