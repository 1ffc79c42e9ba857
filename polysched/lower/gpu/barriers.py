"""Place the fewest barriers that keep the threads of a block in order."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import inf

import islpy as isl

from polysched.analysis.accesses import storage_touch
from polysched.analysis.spans import keeping
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Item, Items, SerialLoop, Work, over, works
from polysched.model.affine import to_sizes
from polysched.model.arrays import Array
from polysched.model.index import TRUE
from polysched.model.statements import Access, Barrier, Statement
from polysched.polyhedra.sets import IN, OUT, one_piece, union

# Where something stands in a kernel: its position in each body, from the outermost. A gap's last one is a half.
Path = tuple[float, ...]


@dataclass(frozen=True)
class _Conflict:
    """A thread at `source` touches what another then touches at `sink`, in the loop body at `scope`.

    If it `is_carried`, the second comes in a later iteration of that loop.
    """

    source: Path
    sink: Path
    scope: Path
    is_carried: bool
    array: str
    after_write: bool

    def is_met_by(self, gap: Path) -> bool:
        """Whether a barrier at `gap` orders it. In a deeper loop, it is sure to run only beside one of the two ends."""
        body = gap[:-1]
        follows = self.source[: len(body)] == body and gap > self.source
        precedes = self.sink[: len(body)] == body and gap < self.sink
        inside = body[: len(self.scope)] == self.scope and (self.is_carried or self.source < gap < self.sink)
        return inside and (follows or precedes)


@dataclass(frozen=True, eq=False)
class _ThreadAccess:
    """`relation` is `{ [threads, serial loops, lanes] -> [element] }`, with the block's variables as parameters."""

    path: Path
    access: Access
    relation: isl.Map
    is_exit: bool

    def source(self, scope: Path) -> Path:
        """Where it stands as the first of a pair. The last test of a loop is followed by no barrier in that loop."""
        loop = self.path[:-1]
        return (*loop, inf) if self.is_exit and len(scope) < len(loop) else self.path


def with_barriers(items: Items, mapping: ThreadMapping, arrays: Iterable[Array], repeats: bool) -> Items:
    """`items` with barriers for the conflicts on `arrays`. If the kernel `repeats`, a block goes on to do another's."""
    conflicts = list(_conflicts(items, mapping, {array.name: array for array in arrays}, repeats))
    reasons: dict[Path, str] = {}
    for scope in sorted({conflict.scope for conflict in conflicts}, key=lambda path: (-len(path), path)):
        left = [c for c in conflicts if c.scope == scope and not any(map(c.is_met_by, reasons))]
        for gap in _fewest(left, [(*scope, n + 0.5) for n in range(len(_body(items, scope)))]):
            reasons[gap] = _reason([conflict for conflict in left if conflict.is_met_by(gap)])
    items = _inserted(items, (), reasons, mapping.uniform_variables)
    return tuple(map(_convex, items)) if mapping.wavefronts else items


def _convex(item: Item) -> Item:
    """A loop over the convex hull of its wavefronts. Idle ones at the grid's edge cost less than a test in each."""
    if not isinstance(item, SerialLoop) or item.together is None:
        return item
    return replace(item, together=one_piece(item.together.remove_divs()))


def _fewest(conflicts: Sequence[_Conflict], gaps: list[Path]) -> list[Path]:
    """The fewest of a loop body's `gaps` whose barriers meet all of `conflicts`.

    The gaps form a circle, and any gap of some arc meets a conflict. So each gap of the shortest arc is tried as the
    first barrier, which cuts the circle into a line, where the greedy choice is the best.
    """
    arcs = {frozenset(n for n, gap in enumerate(gaps) if conflict.is_met_by(gap)) for conflict in conflicts}
    best: list[int] = []
    for start in sorted(min(arcs, key=lambda arc: (len(arc), min(arc)), default=()), reverse=True):
        chosen = [start]
        ends = [(max((n - start) % len(gaps) for n in arc), sorted(arc)) for arc in arcs]
        for end, arc in sorted(ends):
            if not set(arc).intersection(chosen):
                chosen.append((end + start) % len(gaps))
        best = chosen if not best or len(chosen) < len(best) else best
    return [gaps[n] for n in best]


def _conflicts(items: Items, mapping: ThreadMapping, arrays: Mapping[str, Array], repeats: bool) -> Iterator[_Conflict]:
    threads = len(mapping.thread_variables)
    by_storage: dict[str, list[_ThreadAccess]] = {}
    for path, (work, loops) in zip(_paths(items), works(items), strict=True):
        variables = (*mapping.thread_variables, *(loop.variable for loop in loops), *(x.variable for x in work.lanes))
        statement = Statement("W", variables, over(work.where, "W", variables), work.bodies[0])
        test = loops[-1].exit if loops else None
        is_exit = test is not None and path[-1] <= loops[-1].body.index(test)
        for access in statement.accesses:
            if mapping.wavefronts and access.element:
                # The outline of a slanted tile has too many cases for isl, and spares no barrier.
                access = replace(access, element=replace(access.element, guard=TRUE))
            if array := arrays.get(access.array):
                relation = storage_touch(statement, access, array).relation
                by_storage.setdefault(array.storage, []).append(_ThreadAccess(path, access, relation, is_exit))
    for first, second in (pair for touches in by_storage.values() for pair in product(touches, touches)):
        if not first.access.writes and not second.access.writes:
            continue
        array = arrays[first.access.array]
        cause = array.name, first.access.writes
        if repeats and array.scope != "global":
            early, late = (keeping(t.relation.wrap(), ()).unwrap() for t in (first, second))
            if _between_threads(early.apply_range(late.reverse()), threads):
                yield _Conflict(first.source(()), second.path, (), True, *cause)
        pairs = mapping.state.sizes.given(first.relation.apply_range(second.relation.reverse()))
        depth = 0
        while depth < min(len(first.path), len(second.path)) - 1 and first.path[depth] == second.path[depth]:
            if _between_threads(pairs.order_lt(IN, threads + depth, OUT, threads + depth), threads):
                scope = first.path[: depth + 1]
                yield _Conflict(first.source(scope), second.path, scope, True, *cause)
            pairs = pairs.equate(IN, threads + depth, OUT, threads + depth)
            depth += 1
        if first.path < second.path and _between_threads(pairs, threads):
            yield _Conflict(first.source(first.path[:depth]), second.path, first.path[:depth], False, *cause)


def _between_threads(pairs: isl.Map, threads: int) -> bool:
    orders = (pairs.order_lt, pairs.order_gt)
    return not pairs.is_empty() and any(not order(IN, n, OUT, n).is_empty() for n in range(threads) for order in orders)


def _reason(conflicts: Sequence[_Conflict]) -> str:
    """The comment on a barrier. Waiting for the reads of an array implies its writes, which are then not named."""
    read = sorted({conflict.array for conflict in conflicts if not conflict.after_write})
    written = sorted({conflict.array for conflict in conflicts}.difference(read))
    done = {"written": written, "finished reading": read}
    parts = [f"{verb} {', '.join(names)}" for verb, names in done.items() if names]
    return f"Wait until every thread has {' and '.join(parts)}."


def _paths(items: Iterable[Item], path: Path = ()) -> Iterator[Path]:
    for position, item in enumerate(items):
        yield from [(*path, position)] if isinstance(item, Work) else _paths(item.body, (*path, position))


def _body(items: Items, path: Path) -> Items:
    for position in path:
        loop = items[int(position)]
        assert isinstance(loop, SerialLoop)
        items = loop.body
    return items


def _inserted(items: Items, path: Path, reasons: Mapping[Path, str], uniform: list[str]) -> Items:
    """`items` with the barriers. A loop around one, or around a shuffle, gets bounds in the `uniform` variables."""
    new: list[Item] = []
    for position, item in enumerate(items):
        inside = (*path, position)
        waits = any(gap[: len(inside)] == inside for gap in reasons)
        if isinstance(item, SerialLoop) and (waits or any(work.is_collective for work, _ in works(item.body))):
            known = [*uniform, item.variable]
            together = union(keeping(work.where, known) for work, _ in works(item.body))
            item = replace(item, body=_inserted(item.body, inside, reasons, known), together=together)
        new.append(item)
        if reason := reasons.get((*path, position + 0.5)):
            new.append(Work((Barrier(reason),), to_sizes(TRUE)))
    return tuple(new)
