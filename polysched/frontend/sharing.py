"""Writes in place to an array that the trace holds in two places, where Python has one.

A variable that a loop rebinds, or that a condition chooses, has storage of its own: a copy, which the recorder knows as
an `Alias` of its source. A dataflow analysis finds the pairs of storage that may be one array at each write, and whose
other half is still used. Mostly there is none. Otherwise a flag tells at run time, and the write is repeated:

    z = x if c else y                z = where(c, x, y)
                                     same = c
    z[0] = 1                  ->     z[0] = 1
    return x.sum()                   if same: x[0] = z[0]

That takes two whole arrays, whose subscripts agree. A write that would have to go through a view is refused.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, product
from typing import TypeVar

from polysched.errors import Unsupported
from polysched.frontend.tracing.builders import any_holds, both
from polysched.frontend.tracing.facts import ROOT, Scope, SourceLoop
from polysched.frontend.tracing.recorder import Alias, Operation, Recorder, TensorStorage, backward_slice
from polysched.frontend.worklist import reachable
from polysched.model.dtypes import BOOL
from polysched.model.expressions import Element, Expression, constant, loads_of
from polysched.model.index import Index, at_least

_Keys = frozenset[str]
_Pair = frozenset[str]
_T = TypeVar("_T")
_FALSE, _TRUE = constant(False, BOOL), constant(True, BOOL)


@dataclass(eq=False)
class _Step:
    """An operation, or some aliases that are made at once, or the place in an iteration where an array is `born`.

    The analysis fills in the storage that is `live` after it, and the `pairs` that may be one array before it.
    """

    scope: Scope
    operation: Operation | None = None
    aliases: tuple[Alias, ...] = ()
    born: _Keys = frozenset()
    uses: _Keys = frozenset()
    live: _Keys = frozenset()
    pairs: frozenset[_Pair] = frozenset()

    @property
    def replaced(self) -> _Keys:
        """The storage that stands for another array from here on."""
        return self.born | {alias.copy.key for alias in self.aliases if alias.replaces}

    @property
    def touched(self) -> list[str]:
        return _keys(self.aliases) if self.operation is None else [self.operation.target.array, *self.operation.reads]

    def sources(self, key: str) -> list[tuple[str, Expression | None]]:
        """What `key` may be a copy of after this step, and when."""
        given = [(alias.source.key, alias.when) for alias in self.aliases if alias.copy.key == key]
        return given if key in self.replaced else [*given, (key, None)]


@dataclass
class _Loop:
    is_entered: bool
    body: list["_Step | _Loop"] = field(default_factory=list)


def is_in_place(operation: Operation) -> bool:
    """A store, or `ufunc.at`, which reads the element that it writes and is not a reduction or a scan."""
    if operation.kind == "update":
        return operation.shared is None and operation.target in operation.nodes
    return operation.kind == "store"


class Sharing:
    """`refusals` has one for each write that cannot be repeated. If there is none, `repeat_writes` does the rest."""

    def __init__(self, recorder: Recorder, results: Collection[str]) -> None:
        self._recorder = recorder
        self._flags: dict[_Pair, Element] = {}
        self._steps: list[_Step] = []
        self._repeats: dict[_Step, list[str]] = {}
        self.refusals: list[Unsupported] = []
        stored = {operation.target.array for operation in recorder.operations if is_in_place(operation)}
        written = [group for group in _connected(recorder.aliases) if not stored.isdisjoint(_keys(group))]
        self._groups = {key: group for group in written for key in _keys(group)}
        if not self._groups:
            return
        kept = [key for key, storage in recorder.storage.items() if storage.is_argument or storage.has_effect]
        kept += [*results, *(alias.copy.key for alias in recorder.aliases if not alias.replaces)]
        self._needed = backward_slice([*kept, *stored.intersection(self._groups)], recorder.operations)
        self._kept = frozenset(kept).intersection(self._groups)
        self._unborn = set(self._groups)
        nest = self._nested(list(self._in_order()), 0)
        self._find_live(nest, self._kept)
        self._find_pairs(nest, frozenset())
        self._find_repeats()

    def _in_order(self) -> Iterator[_Step]:
        aliases = defaultdict(list)
        for alias in self._recorder.aliases:
            if alias.copy.key in self._groups:
                aliases[alias.position].append(alias)
        for position, operation in enumerate([*self._recorder.operations, None]):
            for scope, made in groupby(aliases[position], lambda alias: alias.scope):
                together = tuple(made)
                used = frozenset(alias.source.key for alias in together if alias.copy.key in self._needed)
                yield _Step(scope, aliases=together, uses=used)
            if operation is not None:
                key = operation.target.array
                touched = [*operation.reads, *([key] if is_in_place(operation) else [])] if key in self._needed else []
                yield _Step(operation.scope, operation, uses=frozenset(touched).intersection(self._groups))

    def _nested(self, steps: list[_Step], depth: int) -> list[_Step | _Loop]:
        """The steps that matter, under the loops from `depth` on. `_steps` gains them all."""
        nest = list[_Step | _Loop]()
        # An inner loop's steps stay together, and any other stands alone.
        for key, members in groupby(steps, lambda step: step.scope.loops[depth : depth + 1] or step):
            group = list(members)
            births = self._births(group, depth)
            self._steps += births
            nest += births
            if isinstance(key, _Step):
                self._steps.append(key)
                nest += [key] if key.uses or key.aliases else []
            else:
                nest.append(_Loop(self._is_entered(key[0], group), self._nested(group, depth + 1)))
        return nest

    def _births(self, steps: list[_Step], depth: int) -> list[_Step]:
        """For the arrays that each iteration at `depth` makes anew, and that these steps are the first to touch."""
        touched = {key for step in steps for key in step.touched}.intersection(self._unborn) if depth else set()
        born = [key for key in sorted(touched) if len(self._storage(key).scope.loops) == depth]
        self._unborn.difference_update(born)
        return [_Step(self._storage(key).scope, born=frozenset([key])) for key in born]

    def _storage(self, key: str) -> TensorStorage:
        return self._recorder.storage[key]

    def _is_entered(self, loop: SourceLoop, steps: list[_Step]) -> bool:
        """Whether it has an iteration, wherever the variables that it rebinds have been made."""
        facts = self._recorder.facts
        rebound = [alias for step in steps for alias in step.aliases if loop not in alias.copy.scope.loops]
        scopes = {alias.copy.scope for alias in rebound}
        may_stop = any(alias.scope.predicate is not alias.copy.scope.predicate for alias in rebound)
        if loop.span is None or len(scopes) != 1 or may_stop:
            return False
        with facts.inside(scopes.pop()):
            is_closed = all(end.variables <= {*facts.scope.iterators, *facts.sizes.names} for end in loop.span)
            return is_closed and facts.proves(at_least(loop.span[1], loop.span[0]))

    def _find_live(self, nest: list[_Step | _Loop], live: _Keys) -> _Keys:
        for item in reversed(nest):
            if isinstance(item, _Step):
                item.live |= live
                live = (live - item.replaced) | item.uses | self._kept
            else:
                at_end = _fixed_point(live, partial(self._find_live, item.body))
                live = self._find_live(item.body, at_end) if item.is_entered else at_end
        return live

    def _find_pairs(self, nest: list[_Step | _Loop], pairs: frozenset[_Pair]) -> frozenset[_Pair]:
        for item in nest:
            if isinstance(item, _Step):
                item.pairs |= pairs
                pairs = _after(item, pairs)
            else:
                at_start = _fixed_point(pairs, partial(self._find_pairs, item.body))
                pairs = self._find_pairs(item.body, at_start) if item.is_entered else at_start
        return pairs

    def _find_repeats(self) -> None:
        # A view of an array that nothing else holds is as good as a new array.
        views: set[Alias] = set()
        for step in self._steps:
            held = step.live.union(*step.pairs) if step.aliases else frozenset()
            views.update(alias for alias in step.aliases if not alias.is_whole and alias.source.key in held)
        for step in self._steps:
            if step.operation is None or not is_in_place(step.operation):
                continue
            key = step.operation.target.array
            others = sorted(other for pair in step.pairs if key in pair for other in pair - {key} if other in step.live)
            if not others:
                continue
            self._repeats[step] = others
            refusal = next((alias.refusal for alias in self._groups[key] if alias in views), None)
            if refusal is not None and refusal not in self.refusals:
                self.refusals.append(refusal)

    def repeat_writes(self) -> None:
        """Add the flags and the repeated writes to the record."""
        recorder = self._recorder
        if not self._repeats:
            return
        for pair in sorted({pair for step in self._steps for pair in step.pairs}, key=sorted):
            flag = recorder.allocate(BOOL, ())
            flag.name, flag.pinned = "same", True
            self._flags[pair] = flag.whole
        operations = [Operation("define", ROOT, (), flag, _FALSE) for flag in self._flags.values()]
        for step in self._steps:
            if step.operation is None:
                operations += self._set_flags(step)
            else:
                operations += [step.operation, *(self._repeat(step.operation, x) for x in self._repeats.get(step, ()))]
        recorder.operations[:] = operations

    def _set_flags(self, step: _Step) -> list[Operation]:
        """All are read before any is written."""
        reads, writes = [], []
        for pair, flag in self._flags.items():
            if pair.isdisjoint(step.replaced):
                continue
            ways = []
            for (a, when_a), (b, when_b) in product(*map(step.sources, sorted(pair))):
                if a == b or frozenset([a, b]) in step.pairs:
                    ways.append(both(when_a, when_b, None if a == b else self._flags[frozenset([a, b])]) or _TRUE)
            with self._recorder.facts.inside(step.scope):
                held = self._recorder.allocate(BOOL, ()).whole
            reads.append(Operation("define", step.scope, (), held, any_holds(*ways) if ways else _FALSE))
            writes.append(Operation("rebind", step.scope, (), flag, held, step.scope.predicate))
        return reads + writes

    def _repeat(self, write: Operation, key: str) -> Operation:
        """Copy what `write` has changed, or all of the array if it may have changed its own subscripts."""
        extents, source = write.extents, write.target
        by_data = [subscript for subscript in source.subscripts if not isinstance(subscript, Index)]
        if any(load.array in self._groups for subscript in by_data for load in loads_of(subscript)):
            extents, source = self._storage(source.array).extents, self._storage(source.array).whole
        same = both(write.scope.predicate, self._flags[frozenset([source.array, key])])
        target = Element(source.dtype, key, source.subscripts, source.guard)
        return Operation("store", write.scope, extents, target, source, same)


def overlap_refusals(recorder: Recorder, live: set[str], memory: Mapping[str, str]) -> Iterator[Unsupported]:
    """For the copies of an argument that overlaps another. No flag could say what a later write does to them."""
    for alias in recorder.aliases:
        shared = [key for key in memory if memory[key] == memory.get(alias.source.key)]
        later = filter(is_in_place, recorder.operations[alias.position :])
        if len(shared) > 1 and alias.copy.key in live and any(write.target.array in shared for write in later):
            yield alias.refusal


def _after(step: _Step, pairs: frozenset[_Pair]) -> frozenset[_Pair]:
    """The pairs that may be one array after `step`."""
    if not step.aliases and not step.born:
        return pairs
    holders = defaultdict(set)  # By storage before the step: that which holds its array after it.
    for key in step.live:
        for source, _ in step.sources(key):
            holders[source].add(key)
    links = [*(tuple(pair) for pair in pairs), *((source, source) for source in holders)]
    return frozenset(frozenset([a, b]) for x, y in links for a, b in product(holders[x], holders[y]) if a != b)


def _fixed_point(start: frozenset[_T], step: Callable[[frozenset[_T]], frozenset[_T]]) -> frozenset[_T]:
    while not (more := step(start)) <= start:
        start |= more
    return start


def _keys(aliases: Iterable[Alias]) -> list[str]:
    return list(dict.fromkeys(storage.key for alias in aliases for storage in (alias.source, alias.copy)))


def _connected(aliases: list[Alias]) -> Iterator[list[Alias]]:
    """The groups of aliases that are linked by the storage that they have in common."""
    links = defaultdict(list)
    for alias in aliases:
        links[alias.source].append(alias)
        links[alias.copy].append(alias)
    seen: set[Alias] = set()
    for first in aliases:
        if first not in seen:
            seen.update(group := reachable([first], lambda alias: links[alias.source] + links[alias.copy]))
            yield group
