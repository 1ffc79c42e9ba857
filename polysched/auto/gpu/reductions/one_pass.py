"""Which folds of a kernel over rows can share one pass over the columns, and what that pass costs.

    for i                                       for i
      for j: m[i] = maximum(m[i], x[i, j])        for tile: x[i, j] waits in registers for both folds
      for j: l[i] += exp(x[i, j] - m[i])    ->    for j: y[i, j] = exp(x[i, j] - m[i]) / l[i]
      for j: y[i, j] = ...

`fuse_folds` derives the repairs. What is no fold, or cannot be repaired, keeps a pass of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from polysched.analysis.accumulation import accumulators
from polysched.analysis.chains.reading import Chain
from polysched.analysis.chains.repairs import Summary
from polysched.analysis.folds import Operator, update_of
from polysched.analysis.liveness import users
from polysched.analysis.spans import in_loops
from polysched.auto.chains import Ready
from polysched.auto.gpu.reductions.geometry import best_seconds, chain_tiles
from polysched.auto.gpu.reductions.row_operands import RowOperands, row_operands
from polysched.auto.plan import Declined, Plan, cause
from polysched.auto.tile_folds import reduce_tiles
from polysched.cost.choice import is_clearly_faster
from polysched.cost.operations import operations
from polysched.cost.shapes.row_tiles import Geometry, RowWork, gains_from_vectors
from polysched.errors import IllegalSchedule
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.expressions import Element, Expression, with_parts
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, statement_names
from polysched.passes.declaration import Made
from polysched.passes.rewrites.shared.producers import is_compared


class Tiling(NamedTuple):
    """A team takes `size` columns of the `folds` at a time, in vectors that are aligned by an array if one is named."""

    folds: list[str]
    shape: Geometry
    size: int
    align: str | None


def folds_in(state: State, loop: Loop) -> list[str]:
    """The statements that fold along a loop of columns."""
    folded = accumulators(state, loop)
    return [name for name in statement_names(loop) if state.statements[name].accesses[-1].array in folded]


def chain_tiling(plan: Plan, operands: RowOperands, whole: Geometry, is_apart: bool) -> Tiling:
    """Inline what lies between the folds, and choose their tiles. `whole` is the shape that takes a pass for each.

    Other phases get kernels of their own if they come `apart`. Raises `Declined` if one pass gains nothing.
    """
    ready, device = _longest_chain(plan, operands), plan.state.device
    work = _work_in_tiles(ready, operands.row.name, whole.work)
    if work.phases >= whole.work.phases:
        raise Declined("the statements beside its folds would still need as many passes")
    if not (shapes := chain_tiles(replace(work, phases=1) if is_apart else work, device)):
        raise Declined("no tile of the folds' operands fits the registers")
    shape = plan.choose(f"{ready.statements[-1]}.tile", *shapes)
    if not is_apart and is_clearly_faster(whole.seconds, best_seconds(shape)):
        raise Declined("that is estimated to be faster than one pass with repairs")
    plan.follow(ready.fork)

    # Ragged rows get whole vectors, if a tile leaves room for the columns that are then skipped.
    row, width, size = plan.state.loop(operands.row.name), VECTOR_BYTES // operands.itemsize, shape.block[1]
    vectors, rest = divmod(shape.virtual[1] * shape.step[1], width)
    is_narrow = work.fast == "columns" and shape.step[1] < width and not rest
    gains = is_narrow and gains_from_vectors(replace(work, columns=size), width, device)
    if gains and (array := row_operands(plan.state, row, row).aligner()):
        shape = replace(shape, step=(shape.step[0], width), virtual=(shape.virtual[0], vectors))
        return Tiling(ready.statements, shape, size - width, array)
    return Tiling(ready.statements, shape, size, None)


def _longest_chain(plan: Plan, operands: RowOperands) -> Ready:
    """The folds of as many phases as can share a pass. Raises `Declined` with the reason if no two can."""
    phases = [folds for loop in operands.columns if (folds := folds_in(plan.state, loop))]
    reason = "only one of its phases folds"
    for count in range(len(phases), 1, -1):
        try:
            return _as_chain(plan.fork(), operands.row, [name for folds in phases[:count] for name in folds])
        except IllegalSchedule as error:
            reason = cause(error).rstrip(".").replace("the schedule ", "fuse_folds ", 1)
    raise Declined(reason)


def _as_chain(fork: Plan, row: Loop, folds: list[str]) -> Ready:
    if between := _between(fork.state, row, folds):
        fork.take("inline", *between, why="Each fold of a chain computes its terms from the results of the others.")
    return Ready(fork, folds, Summary(Chain(fork.state, folds)))


def _between(state: State, row: Loop, folds: Sequence[str]) -> list[str]:
    """The arrays that the row computes for the `folds` to read: temporaries, and whatever needs an earlier result."""
    read, found = {access.array for name in folds for access in state.statements[name].accesses}, []
    results = {state.statements[name].accesses[-1].array for name in folds}
    earlier = (state.statements[name] for name in takewhile(lambda name: name != folds[-1], statement_names(row)))
    assignments = [statement for statement in earlier if not update_of(statement.body)]
    following = set(results)
    for statement in assignments:
        if any(access.array in following for access in statement.accesses[:-1]):
            following.add(statement.accesses[-1].array)
    for statement in reversed(assignments):
        array = state.arrays[statement.accesses[-1].array]
        if array.name in read - results and (array.role == "temporary" or array.name in following):
            readers = {place.leaf.statement for place in users(state, array.name)} - {statement.name, *folds}
            if readers and is_compared(state, array.name):
                raise IllegalSchedule(f"would compute {array.name} twice, though it is tested for equality")
            found.append(array.name)
            read |= {access.array for access in statement.accesses}
    return [name for name in state.arrays if name in found]


def _work_in_tiles(ready: Ready, row: str, work: RowWork) -> RowWork:
    """`work` as it is once the chain takes one pass. Each other loop of columns is still a phase."""
    state, summary = ready.fork.state, ready.summary
    operands = row_operands(state, state.loop(row), state.loop(row))
    others = [name for loop in operands.columns for name in statement_names(loop) if name not in ready.statements]
    phases = 1 + sum(not set(others).isdisjoint(statement_names(loop)) for loop in operands.columns)
    read = {access.array for name in ready.statements for access in state.statements[name].accesses}

    def instructions(values: Sequence[Expression], known: Sequence[Expression]) -> float:
        """Those of the `values`, if the `known` ones are in registers."""
        held = {node: Element(node.dtype, f"@{n}", ()) for n, node in enumerate(known)}
        bodies = (Assign(Element(value.dtype, "@", ()), with_parts(value, held)) for value in values)
        return operations(tuple(bodies)).instructions

    totals = summary.totals
    terms = instructions([total.term for total in totals], [*summary.of_rows, *totals]) + len(totals)
    rest = operations(tuple(state.statements[name].body for name in others)).instructions
    repairs = instructions([*summary.of_rows, *summary.repairs.values()], totals)
    words = operands.words_of(name for name in operands.phases if name in read)
    return replace(work, words=words, instructions=terms + rest, phases=phases, totals=len(totals), repairs=repairs)


def fuse_folds(plan: Plan, folds: Sequence[str], size: int, chunk: int | None, why: str) -> Made:
    """Take the step, and let threads share the columns of a tile."""
    made = plan.take("fuse_folds", *folds, size=size, chunk=chunk, why=why)
    reduce_tiles(plan, made["tile"][0])
    return made


def take_equal_folds_once(plan: Plan, operands: RowOperands) -> None:
    """`mean` and `var` both take the sum of a row. As a chain with a single tile, such folds keep one total."""
    state = plan.state
    for loop in operands.columns:
        folds = folds_in(state, loop)
        if len({_fold_in_loops(state, name) for name in folds}) < len(folds):
            with plan.trying(f"The equal folds among {', '.join(folds)} are each taken"):
                fuse_folds(plan, folds, operands.length.constant, None, "Equal folds are taken once.")


def _fold_in_loops(state: State, name: str) -> tuple[Operator, Expression]:
    update = update_of(state.statements[name].substituted(in_loops(state, state.places_of(name)[0])).body)
    assert update is not None
    return update.operator, update.term
