"""The part of a program that a rewrite touches, as two small programs to compare.

It is a run of outermost nests. A last statement, the same in both, reads each array that outlives them, so that
"every result gets its last value" is one more case of "every read sees what it saw".
"""

from collections.abc import Sequence
from functools import cached_property
from operator import is_

import islpy as isl

from polysched.errors import InternalError
from polysched.model.affine import to_set
from polysched.model.arrays import Array
from polysched.model.expressions import Element
from polysched.model.index import index
from polysched.model.rewrite import Origin, Rewrite
from polysched.model.state import State, memoized
from polysched.model.statements import Opaque, Reference, Statement, element_coordinates
from polysched.model.tree import Leaf, Node, Place, parts_of, sequence, statement_names
from polysched.polyhedra.sets import IN, graph

RESULT = "@result"


class Window:
    """`old` and `new` are the two programs. The `defined` arrays hold values when they start.

    For one iteration of a loop, any old array may hold values, and those that are `live_outside` it are results.
    """

    def __init__(self, before: State, after: State, rewrite: Rewrite, live_outside: set[str] | None = None) -> None:
        origins = (origin for some in rewrite.origins.values() for origin in some if isinstance(origin, Origin))
        named = {*rewrite.recomputed, *(origin.statement for origin in origins)}
        was, now = parts_of(before.tree), parts_of(after.tree)
        head = _untouched(before, after, was, now, named)
        tail = _untouched(before, after, was[head:][::-1], now[head:][::-1], named)
        old_nests, new_nests = was[head : len(was) - tail], now[head : len(now) - tail]

        visible = {name for name, array in before.arrays.items() if array.role != "temporary"}
        if changed := [name for name in visible if after.arrays.get(name) != before.arrays[name]]:
            raise InternalError(f"a step has changed the array {changed[0]}, which the caller sees")
        arguments = {name for name in visible if before.arrays[name].role == "argument"}
        self.defined = arguments | _arrays(before, was[:head], writes=True)

        live = visible | _arrays(before, was[len(was) - tail :], writes=False)
        if live_outside is not None:
            self.defined, live = set(before.arrays), live | live_outside
        written = _arrays(before, old_nests, writes=True) | _arrays(after, new_nests, writes=True)
        results = [_result_reader(before.arrays[name]) for name in sorted(live & written)]
        self.old, self.new = _program(before, old_nests, results), _program(after, new_nests, results)
        self._with_origins = rewrite.origins.keys()

    @cached_property
    def unmoved(self) -> set[str]:
        """The statements that stand for themselves, with their old instances and in their old order."""
        names = self.old.statements.keys() & (self.new.statements.keys() - self._with_origins)
        same = {name for name in names if _runs_alike(self.old, self.new, name)}
        was, now = ([x for x in _leaf_names(state) if x in same] for state in (self.old, self.new))
        return same if was == now else set()

    @cached_property
    def steady(self) -> set[str]:
        """The storage that the same instances write as before, at the same elements and in the same order."""
        storages = {array.storage for array in self.old.arrays.values() if self.new.arrays.get(array.name) == array}
        for storage in self.old.writes.keys() | self.new.writes.keys():
            was, now = ({(s.name, a) for s, a in state.writes.get(storage, ())} for state in (self.old, self.new))
            if was != now or any(name not in self.unmoved for name, _ in was):
                storages.discard(storage)
        return storages

    def is_same_memory(self, array: str, old_reader: str, new_reader: str, is_same_point: bool) -> bool:
        """Whether it takes no analysis to see that `array` holds the same at the times of two instances."""
        if array not in self.old.arrays or (storage := self.old.arrays[array].storage) not in self.steady:
            return False
        if is_same_point and old_reader == new_reader and new_reader in self.unmoved:
            return True
        earlier = _writers_before(self.old, old_reader, storage)
        return earlier is not None and earlier == _writers_before(self.new, new_reader, storage)


def _untouched(before: State, after: State, was: Sequence[Node], now: Sequence[Node], named: set[str]) -> int:
    """How many of the leading nests are as they were, hold no `named` statement, and share none with the others."""
    count, leaves_to_come = 0, dict[str, int]()
    for position, (old, new) in enumerate(zip(was, now, strict=False)):
        if old is not new:
            break
        for leaf in old.contents.leaves:
            statement = before.statements[leaf.statement]
            arrays = {access.array for access in statement.accesses}
            if statement is not after.statements[leaf.statement] or statement.name in named:
                return count
            if any(before.arrays[name] != after.arrays.get(name) for name in arrays):
                return count
            leaves_to_come[leaf.statement] = leaves_to_come.get(leaf.statement, len(before.leaves[leaf.statement])) - 1
        if not any(leaves_to_come.values()):
            count, leaves_to_come = position + 1, {}
    return count


def _arrays(state: State, nests: Sequence[Node], writes: bool) -> set[str]:
    statements = (state.statements[name] for nest in nests for name in statement_names(nest))
    return {access.array for statement in statements for access in statement.accesses if access.writes == writes}


def elements_of(array: Array, name: str | None = None) -> isl.Set:
    axes = element_coordinates(len(array.shape))
    return to_set(array.contains(list(map(index, axes))), name, axes)


def _result_reader(array: Array) -> Statement:
    name, axes = f"{RESULT} {array.name}", tuple(element_coordinates(len(array.shape)))
    element = Element(array.dtype, array.name, tuple(map(index, axes)))
    return Statement(name, axes, elements_of(array, name), Opaque("", (Reference("result", element),)))


def _program(state: State, nests: Sequence[Node], results: list[Statement]) -> State:
    statements = {result.name: result for result in results}
    statements |= {name: state.statements[name] for nest in nests for name in statement_names(nest)}
    tree = sequence([*nests, *(Leaf(result.name, result.domain) for result in results)])
    return state.as_source(statements=statements, tree=tree)


def _leaf_names(state: State) -> list[str]:
    return [leaf.statement for leaf in state.tree.contents.leaves]


def _runs_alike(old: State, new: State, name: str) -> bool:
    """Whether a statement has the same instances at the same times. It may have gained iterators that they imply."""
    iterators, was, now = old.statements[name].iterators, old.places_of(name), new.places_of(name)
    if new.statements[name].iterators[: len(iterators)] != iterators or _outline(was) != _outline(now):
        return False
    for first, second in zip(was, now, strict=True):
        instances = second.leaf.instances
        if instances is first.leaf.instances and all(map(is_, first.values(first.loops), second.values(second.loops))):
            continue
        origin = graph(instances, (new.statements[name].function(index(x)) for x in iterators))
        times = second.times(second.loops).apply_domain(origin)
        if not origin.is_injective() or not times.is_equal(first.times(first.loops).reset_tuple_id(IN)):
            return False
    return True


def _outline(places: list[Place]) -> list[list[str]]:
    return [[loop.name for loop in place.loops for _ in loop.dims] for place in places]


@memoized
def _writers_before(state: State, reader: str, storage: str) -> set[str] | None:
    """The writers that are done before the reader's first nest, or None if one runs before its last nest is over."""
    nests, earlier = state.nests, set()
    for writer, _ in state.writes.get(storage, ()):
        if nests[writer.name][-1] < nests[reader][0]:
            earlier.add(writer.name)
        elif nests[writer.name][0] <= nests[reader][-1]:
            return None
    return earlier
