"""What a subtree does to an accumulator, and whether a `Reduce` mark over it is true."""

from dataclasses import dataclass

from polysched.analysis.folds import Operator, Update, update_anywhere, update_of
from polysched.analysis.spans import in_loops, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.index import TRUE, Index
from polysched.model.marks import Reduce
from polysched.model.state import State, memoized
from polysched.model.statements import Assign, accesses_of
from polysched.model.tree import Loop, Mark, Node, Place, shared_loops


@dataclass(frozen=True)
class Accumulation:
    """The statements that update an array with one operator. It is a scan if it has `readers` of the running value.

    The loops of a scan, and those of a product of floats, may go to threads, but each `keeps_order`.
    See `passes/accuracy/long_products.py` for a product that does not.
    """

    operator: Operator
    updates: dict[Place, Update]
    readers: list[Place]
    keeps_order: bool


@memoized
def accumulation(state: State, node: Node, array: str) -> Accumulation:
    """Raises unless each write to `array` under `node` is an update, and any other read follows a lone update."""

    def refuse(why: str) -> IllegalSchedule:
        return IllegalSchedule(f"needs a reduction into {array}, but {why}", array=array)

    if state.array(array).overlap is not None:
        raise refuse("it overlaps another argument")
    updates: dict[Place, Update] = {}
    readers = []
    for place in state.places_under(node):
        statement = state.statements[place.leaf.statement]
        accesses = [access for access in statement.accesses if access.array == array]
        if any(access.writes for access in accesses):
            if (update := update_of(statement.body)) is None or update.target.guard != TRUE:
                raise refuse(f"{statement.name} does not just fold a term into it")
            updates[place] = update
        elif accesses:
            if not updates or not isinstance(statement.body, Assign):
                raise refuse(f"{statement.name} reads it ahead of any update, or from C")
            read = [subscripts_in_loops(state, place, a.element.subscripts) for a in accesses if a.element]
            updated = [subscripts_in_loops(state, at, update.target.subscripts) for at, update in updates.items()]
            if any(subscripts != read[0] for subscripts in (*read, *updated)):
                raise refuse(f"{statement.name} reads another element of it")
            readers.append(place)
    operators = {update.operator for update in updates.values()}
    if len(operators) != 1:
        raise refuse("its updates have different operators" if updates else "nothing there writes it")
    (operator,) = operators
    if readers and len(updates) > 1:
        raise refuse(f"{readers[0].leaf.statement} reads its running value")
    for reader in readers:
        (writer,) = updates
        shared = shared_loops(reader, writer)
        if not state.sizes.given(reader.times(shared).range()).is_subset(writer.times(shared).range()):
            raise refuse(f"{reader.leaf.statement} also reads it in iterations that do not update it")
    keeps_order = bool(readers) or any(update.keeps_order(state.fastmath) for update in updates.values())
    return Accumulation(operator, updates, readers, keeps_order)


def folds_under(state: State, node: Node, array: str) -> dict[Place, Update]:
    """The updates of `array` under `node`, or none unless they are its only uses there."""
    try:
        found = accumulation(state, node, array)
    except IllegalSchedule:
        return {}
    return {} if found.readers else found.updates


def accumulators(state: State, loop: Loop) -> list[str]:
    """The arrays that `loop` reduces into: it only updates them, at elements that do not depend on it."""
    own, found = set(outer_names([loop])), []
    bodies = (state.statements[place.leaf.statement].body for place in state.places_under(loop))
    for array in dict.fromkeys(update.target.array for update in map(update_of, bodies) if update):
        try:
            updates = accumulation(state, loop, array).updates
        except IllegalSchedule:
            continue
        if all(own.isdisjoint(target_variables(state, place, update)) for place, update in updates.items()):
            found.append(array)
    return found


def scatters(state: State, loop: Loop) -> dict[Place, Update]:
    """The updates of each array that `loop` only updates, with one operator, at elements that data chooses."""
    bodies = {place: state.statements[place.leaf.statement].body for place in state.places_under(loop)}
    found: dict[Place, Update] = {}
    for array in dict.fromkeys(b.target.array for b in bodies.values() if isinstance(b, Assign) and b.target.children):
        using = {place: body for place, body in bodies.items() if any(a.array == array for a in accesses_of(body))}
        updates = {}
        for place, body in using.items():
            update = update_anywhere(body)
            if update and update.target.array == array and update.target.guard == TRUE:
                updates[place] = update
        alike = len(updates) == len(using) and len({update.operator for update in updates.values()}) == 1
        found |= updates if alike and state.arrays[array].overlap is None else {}
    return found


def target_variables(state: State, place: Place, update: Update) -> set[str]:
    """The sizes, and the `outer_names` of the loops, that decide which element is updated."""
    return {name for s in subscripts_in_loops(state, place, update.target.subscripts) if s for name in s.variables}


def unmarked(node: Node) -> tuple[list[Mark], Node]:
    """The `Reduce` marks that start at `node`, and what lies under them."""
    marks = []
    while isinstance(node, Mark) and isinstance(node.label, Reduce):
        marks.append(node)
        node = node.child
    return marks, node


def marked(arrays: list[str], node: Node) -> Node:
    for array in reversed(arrays):
        node = Mark(Reduce(array), node)
    return node


def subscripts_in_loops(state: State, place: Place, subscripts: tuple[object, ...]) -> list[Index | None]:
    """In terms of the `outer_names` of the loops. One that data decides is None."""
    iterators = in_loops(state, place) if subscripts else {}
    return [s.substitute(iterators) if isinstance(s, Index) else None for s in subscripts]
