"""A table that one chain cannot keep to itself, since something else reads it too.

t[i, label[i]], or t[i, i]          an element of each row: `pick` makes it one more fold of the chain
t.min(0) and t.min(1)               folds along both axes: `duplicate` gives each chain a table of its own
"""

from dataclasses import dataclass
from math import prod

from polysched.analysis.chains.prospects import Fold, Prospect, folds_in
from polysched.analysis.contractions import as_product, loops_of
from polysched.analysis.folds import update_of
from polysched.analysis.liveness import users
from polysched.auto.plan import Declined, Plan
from polysched.cost.gpu_time import instruction_rate, spare_instructions, tensor_rate
from polysched.model.dtypes import HALVES
from polysched.model.expressions import loads_of
from polysched.model.index import Index, index
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import statement_names


@dataclass(frozen=True)
class SharedTable:
    """The `array` that `fold` sums, the temporaries `derived` from each of its elements, and the other `readers`."""

    fold: Fold
    array: str
    derived: tuple[str, ...]
    readers: tuple[str, ...]


def shared_table(state: State, prospect: Prospect) -> SharedTable | None:
    """The prospect's one table, if its folds go along two axes or statements pick from it."""
    if len(prospect.tables) != 1:
        return None
    (table,), folds = prospect.tables, {fold.statement: fold for fold in prospect.folds}
    array, depth = state.statements[table.statement].accesses[-1].array, len(table.kept)
    arrays, readers = [array], list[str]()
    for name in arrays:
        for place in users(state, name):
            statement = state.statements[place.leaf.statement]
            target = state.arrays[statement.accesses[-1].array]
            if target.name in arrays or statement.name in (*folds, *readers):
                continue
            loops = {loop for iterator in statement.iterators for loop in loops_of(state, place, index(iterator))}
            if len(loops) < depth:
                readers.append(statement.name)
            elif target.role == "temporary" and len(state.writes[target.name]) == 1:
                arrays.append(target.name)
            else:
                return None
    found = SharedTable(table, array, tuple(arrays[1:]), tuple(readers))
    axes = {axis for fold in prospect.folds for axis in _folded_axes(state, found, fold)}
    return found if axes and (readers or len(axes) > 1) else None


def unshare(shared: SharedTable, spare: int | None, plan: Plan) -> None:
    """A word's store and load take as long as `spare` instructions: by default, on the GPU."""
    if shared.derived:
        plan.take("inline", *shared.derived, why=f"Each reader then takes its terms from {shared.array} itself.")
    for name in shared.readers:
        (place,), columns = plan.state.places_of(name), _folds_by_axis(plan.state, shared)
        loads = (x.element for x in plan.state.statements[name].accesses if x.array == shared.array and x.element)
        by_data = [n for load in loads for n, at in enumerate(load.subscripts) if not isinstance(at, Index)]
        own = [loop.name for loop in place.loops if statement_names(loop) == [name]]
        if not own or not columns:
            raise Declined(f"{name} has no loop of its own")
        why = f"As a fold over the row, what {name} reads of {shared.array} can be found on the way."
        plan.take("pick", own[0], shared.array, axis=(*by_data, max(columns))[0], why=why)
    _, *others = _folds_by_axis(plan.state, shared).values()
    if others and not _is_cheaper_than_stored(plan, shared, spare):
        raise Declined("it takes longer to compute than to store")
    for folds in others:
        why = f"To compute {shared.array} for each of its axes takes less than to store it."
        plan.take("duplicate", shared.array, *folds, why=why)


def _is_cheaper_than_stored(plan: Plan, shared: SharedTable, spare: int | None) -> bool:
    """A second product saves a store, and a load for each of the two chains."""
    state, device = plan.state, plan.state.device
    (place,), statement = state.places_of(shared.fold.statement), state.statements[shared.fold.statement]
    update = update_of(statement.body)
    factors = as_product(update.term, _summed(state, shared.fold)) if update else None
    # A distance takes a difference too. A product of two operands is one multiply-add, or less on tensor cores.
    each: float = 2
    if factors and all(len(loads_of(factor)) == 1 for factor in factors[:2]):
        on_tensor_cores = spare is None and device.tensor_cores != "none" and factors[0].dtype in HALVES
        each = instruction_rate(device) / tensor_rate(device) if on_tensor_cores else 1
    terms = prod(plan.length(loop) for loop in place.loops if loop.name in shared.fold.summed)
    return 2 * terms * each <= 3 * (spare or spare_instructions(device))


def _summed(state: State, fold: Fold) -> frozenset[str]:
    """The iterators that count a fold's terms."""
    (place,), iterators = state.places_of(fold.statement), state.statements[fold.statement].iterators
    return frozenset(name for name in iterators if not loops_of(state, place, index(name)).isdisjoint(fold.summed))


def _folds_by_axis(state: State, shared: SharedTable) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for fold in folds_in(state).values():
        for axis in _folded_axes(state, shared, fold) if fold != shared.fold else ():
            found.setdefault(axis, []).append(fold.statement)
    return found


def _folded_axes(state: State, shared: SharedTable, fold: Fold) -> set[int]:
    """The axes of the table along which a fold goes while it keeps the others, through any derived temporaries."""
    stack, seen, found = [(state.statements[fold.statement].body, _summed(state, fold))], set(), set[int]()
    while stack and fold.statement not in shared.readers:
        seen.add(item := stack.pop())
        body, moving = item
        for load in loads_of(body.value) if isinstance(body, Assign) else ():
            axes = [n for n, at in enumerate(load.static_subscripts) if at.variables & moving]
            if load.array == shared.array:
                found.update(axes)
            elif load.array in shared.derived and load.array in state.arrays:
                writer = state.writes[load.array][0][0].body
                assert isinstance(writer, Assign)
                names = frozenset().union(*(writer.target.static_subscripts[n].variables for n in axes))
                stack += {(writer, names)} - seen
    return found
