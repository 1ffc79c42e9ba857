"""A Python loop as a loop of the program: its body is traced once, and what it carries round gets storage."""

from __future__ import annotations

import ast
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from polysched.errors import Error, Unsupported
from polysched.frontend.limits import OverLimit, check_limit
from polysched.frontend.python.control.carried import Numbers
from polysched.frontend.python.control.cells import Cell, Retype
from polysched.frontend.python.control.conditions import Condition, condition_of, merge, merge_variable
from polysched.frontend.python.control.lists import is_long
from polysched.frontend.python.control.rebound import Rebound, note_copy
from polysched.frontend.python.control.tallies import Tally, Untallied, is_worth_a_tally, kinds_by_data, only_summed
from polysched.frontend.python.control.variables import Deferred, Frame, Unreadable, resolved, supersede
from polysched.frontend.python.syntax.exits import Loop
from polysched.frontend.python.syntax.nodes import assigned, own_nodes
from polysched.frontend.tracing.choices import Kind, variants_of, with_parts
from polysched.frontend.tracing.facts import SourceLoop
from polysched.frontend.tracing.iteration import Walk
from polysched.frontend.tracing.layouts import doubt_unless_alike
from polysched.frontend.tracing.operands import copied
from polysched.frontend.tracing.values import Size, Tensor, exact_index, is_array, is_number, is_traced, size
from polysched.model.dtypes import DType
from polysched.model.index import ZERO, Index, equal, index, negation

_MAX_PEELED = 2
_MAX_PERIOD = 4


class _Again(Exception):
    """The body has shown that the plan was wrong, and the plan has been mended."""


class Peel(Exception):
    """`name` is another kind of value after the first iteration, so that iteration must run on its own.

    If it is `optional`, that only makes the loop faster, and is no reason to require that it has an iteration.
    """

    def __init__(self, loop: _Loop, name: str, optional: bool = False) -> None:
        self.loop = loop
        self.name = name
        self.optional = optional


@dataclass
class _Plan:
    """How variables go round, if not as `Numbers`: `arrays` by copying, and those in `takes` by changing places.

    `counters` rise by a fixed step, so they need not go round at all. A step is None until the body has shown it.
    """

    counters: dict[str, Index | None] = field(default_factory=dict)
    arrays: set[str] = field(default_factory=set)
    takes: dict[str, str] = field(default_factory=dict)
    shifting: set[str] = field(default_factory=set)  # The `arrays` whose layout may differ between iterations.
    dtypes: dict[str, list[DType]] = field(default_factory=dict)  # Of the `arrays` that have variants.
    tallies: dict[str, list[Kind]] = field(default_factory=dict)  # The types that each may have in the end.


def trace_loop(frame: Frame, node: Loop, name: str, walk: Walk, body: Callable[[Any], object]) -> None:
    """Record the loop `name`. `body(item)` assigns the item to the loop's target and runs its statements."""
    facts = walk.recorder.facts
    check_limit("nested loops", len(facts.scope.loops) + 1, walk.recorder.file, node.lineno)
    for peeled in range(_MAX_PEELED + 1):
        if facts.proves(negation(walk.includes(walk.start))):
            return
        loop = _Loop(frame, node, name, walk, body)
        try:
            if not peeled and loop.unassigned and facts.require("a loop's first iteration", walk.includes(walk.start)):
                raise Peel(loop, loop.unassigned[0])
            loop.trace(may_peel=not peeled)
            return
        except Peel as change:
            if change.loop is not loop:
                raise
            if change.optional and not loop.numbers.runs():
                return _unless_empty(frame, walk, partial(trace_loop, frame, node, name, walk, body))
            if peeled == _MAX_PEELED or not facts.require("a loop's first iteration", walk.includes(walk.start)):
                hint = "Give it a value of its final shape and dtype before the loop."
                raise Unsupported(
                    f"changing the kind, shape or dtype of `{change.name}` in a loop", hint=hint
                ) from None
        with facts.inside(replace(facts.scope)):
            body(walk.at(walk.start))
        walk = replace(walk, start=walk.start + walk.step)


def _unless_empty(frame: Frame, walk: Walk, trace: Callable[[], None]) -> None:
    """Trace a loop under the condition that it has an iteration."""
    recorder, before = walk.recorder, dict(frame.variables)
    runs = Condition(walk.includes(walk.start), negation(walk.includes(walk.start)))
    with recorder.facts.inside(runs.side(recorder.facts.scope, True)):
        trace()
    unset = Unreadable("")
    for name, value in list(frame.variables.items()):
        frame.variables[name] = merge_variable(recorder, runs, name, value, before.get(name, unset))


class _Loop:
    def __init__(self, frame: Frame, node: Loop, name: str, walk: Walk, body: Callable[[Any], object]) -> None:
        self.frame, self.walk, self.body = frame, walk, body
        self.recorder, self.facts = walk.recorder, walk.recorder.facts
        self.assigned = frame.routine.assigned_in(node)
        self.before = dict(frame.variables)
        self.name, self.iterator = name, self.facts.new_iterator(name)
        routine = frame.routine
        own = assigned([node.target] if isinstance(node, ast.For) else [])
        first = routine.read_first[node] | (routine.captured - own)
        later = routine.read_after[node] | routine.captured
        self.initial: dict[str, Any] = {}
        for name in self.assigned:
            value = self.before.get(name, Unreadable(""))
            if isinstance(value, Cell | Tally | Unreadable) or (isinstance(value, Deferred) and name not in first):
                continue
            if name in first or (
                name in later and (name in routine.may_keep[node] or not self.facts.proves(walk.includes(walk.start)))
            ):
                with suppress(Unsupported):  # What an earlier loop left may never be read.
                    self.initial[name] = resolved(value)
        # Which iteration of a loop that may stop assigns these last is not known, so they need a value to go round.
        self.unassigned = [
            name
            for name in self.assigned
            if node in routine.exits.flags
            and name in routine.read_after[node]
            and isinstance(self.before.get(name, Unreadable("")), Unreadable | Deferred)
            and name not in self.initial
        ]
        # Whether all that it leaves behind is numbers, which have a value without it too.
        kept = (self.initial.get(name, self.before.get(name)) for name in self.assigned if name in later)
        self.may_be_skipped = all(is_number(value) or isinstance(value, Cell | Tally) for value in kept)
        self.outer = {name: cell for name in self.assigned if isinstance(cell := self.before.get(name), Cell)}
        self.plan, self.numbers = _Plan(), Numbers(walk, self.initial, self.outer)
        for name, value in self.initial.items():
            if name in routine.counters and is_integer(value):
                self.plan.counters[name] = None
            elif is_number(value):
                self._give_cell(name)
        if node in routine.exits.countings:
            self.plan.counters[routine.exits.countings[node].name] = index(walk.step)
        self.holders: dict[str, Rebound] = {}
        self.tallies: dict[str, Tally] = {}
        # A short loop has nothing to gain from another order, and so keeps Python's bits.
        has_loops = any(isinstance(part, ast.For | ast.While) for part in own_nodes(node.body))
        self.sums = set(only_summed(node) - routine.captured) if is_long(walk) or has_loops else set()

    def _give_cell(self, name: str) -> None:
        self.plan.counters.pop(name, None)
        self.numbers.give_layout(name, None)

    def trace(self, may_peel: bool) -> None:
        checkpoint = self.recorder.checkpoint()
        while True:
            try:
                self._attempt(may_peel)
                return
            except Retype as retype:
                if (name := self.numbers.name_of(retype.holder)) is None:
                    raise
                self._undo(checkpoint)
                if retype.layout is None:
                    raise Peel(self, name) from None
                self.numbers.give_layout(name, retype.layout)
            except Untallied as large:
                if large.name not in self.plan.tallies:
                    raise
                self._undo(checkpoint)
                del self.plan.tallies[large.name]
                self._give_cell(large.name)
            except _Again:
                self._undo(checkpoint)
            except Peel:
                self._undo(checkpoint)
                raise
            except Error as error:
                if not self.plan.counters or isinstance(error, OverLimit):
                    raise
                self._undo(checkpoint)  # The fault may be that of a wrong guess at a counter.
                for name in list(self.plan.counters):
                    self._give_cell(name)

    def _undo(self, checkpoint: Any) -> None:
        self.recorder.retry(checkpoint)
        self.frame.variables = dict(self.before)

    def _attempt(self, may_peel: bool) -> None:
        walk, at, numbers = self.walk, index(self.iterator), self.numbers
        self.holders = {}
        self.tallies = {name: tally for name in self.assigned if isinstance(tally := self.before.get(name), Tally)}
        for name, kinds in self.plan.tallies.items():
            self.tallies[name] = Tally(self.recorder, name, self.initial[name], kinds)
        for name in sorted({*numbers.layouts, *self.plan.arrays}):
            supersede(name, self.initial[name])
            if name in numbers.layouts:
                numbers.hold(name)
            else:
                dtypes = self.plan.dtypes.get(name, list(variants_of(self.initial[name])))
                self.holders[name] = Rebound(name, self.initial[name], dtypes, name in self.plan.shifting)
        numbers.begin()
        since = len(self.recorder.operations)
        phases = self._phases()
        scope = walk.scope(self.name, self.iterator, len(phases))
        for phase, places in enumerate(phases):
            inner = scope.where(walk.includes(at + phase * walk.step)) if phase else scope
            if phase and not self.facts.reaches(inner):
                continue
            done = (at - walk.start) // walk.step + phase
            with self.facts.inside(inner):
                starts = {name: self._at_start(name) for name in self.assigned}
            self.frame.variables = self.before | starts | places | self._counted(done)
            with self.facts.inside(inner):
                self.body(walk.at(at + phase * walk.step))
                for name in self.initial:
                    if isinstance(value := self.frame.variables.get(name), Deferred):
                        self.frame.variables[name] = value.get()
                self._check_counters(done)
                self._check_unchanged(phases[(phase + 1) % len(phases)])
                self._copy_round()
            numbers.end(self.frame.variables)
        if not numbers.settle():
            raise _Again
        if may_peel and (numbers.runs() or self.may_be_skipped) and (unsettled := numbers.worth_peeling()):
            raise Peel(self, unsettled, optional=True)
        self._find_tallies(since)
        for name in self.assigned:
            self.frame.variables[name] = numbers.after(name) if name in numbers.heads else self._at_exit(name, phases)
        if self.plan.counters:
            self.frame.variables |= self._counted(self.facts.length(walk.count))

    def _find_tallies(self, since: int) -> None:
        """Mend the plan if a sum's types keep it in order."""
        numbers, found = self.numbers, {}
        for name in sorted(self.sums.intersection(numbers.layouts)):
            if is_worth_a_tally(numbers.heads[name].holder, since):
                found[name] = kinds_by_data(self.recorder, numbers.after(name))
        for name in filter(found.get, found):
            self.sums.remove(name)
            self.plan.tallies[name] = found[name]
        if any(found.values()):
            kept = {name: layout for name, layout in numbers.layouts.items() if name not in self.plan.tallies}
            self.numbers = Numbers(self.walk, self.initial, self.outer)
            for name, layout in kept.items():
                self.numbers.give_layout(name, layout)
            raise _Again

    def _counted(self, iterations: Index) -> dict[str, Any]:
        return {
            name: size(
                self.recorder, exact_index(self.initial[name]) + (step or ZERO) * self.facts.polynomial(iterations)
            )
            for name, step in self.plan.counters.items()
        }

    def _check_counters(self, done: Index) -> None:
        mended = False
        for name, start in self._counted(done).items():
            end, guess = self.frame.variables.get(name), self.plan.counters[name]
            step = exact_index(end) - exact_index(start) if is_integer(end) else None
            if guess is None and step is not None and self.iterator not in step.variables:
                self.plan.counters[name], mended = step, True
            elif step is None or step != guess:
                self._give_cell(name)
                mended = True
        if mended:
            raise _Again

    def _phases(self) -> list[dict[str, Any]]:
        """The arrays that change places, as each iteration of one period finds them."""
        phases = [{name: self.initial[name] for name in self.plan.takes}]
        while True:
            following = {name: phases[-1][source] for name, source in self.plan.takes.items()}
            if all(following[name] is phases[0][name] for name in following):
                return phases
            if len(phases) == _MAX_PERIOD:
                raise Unsupported(f"arrays that take more than {_MAX_PERIOD} iterations to get back to their places")
            phases.append(following)

    def _at_start(self, name: str) -> Any:
        if name in self.holders:
            return self.holders[name].load()
        if name in self.tallies:
            return self.tallies[name]
        if name in self.numbers.heads:
            return self.numbers.heads[name]
        return self.initial.get(name, Unreadable(f"reading `{name}` before it is assigned", signal=Peel(self, name)))

    def _check_unchanged(self, expected: dict[str, Any]) -> None:
        """Mend the plan if a variable that has no holder has changed."""
        now = self.frame.variables
        wanted = {
            name: value
            for name, value in (self.initial | expected).items()
            if name not in (*self.holders, *self.tallies, *self.numbers.heads, *self.plan.counters)
        }
        changed = [name for name, value in wanted.items() if not _is_same(value, now.get(name))]
        if not changed:
            return
        if self.plan.takes:
            raise Unsupported(f"rebinding `{changed[0]}` in a loop whose arrays change places")
        for name in changed:
            if not (is_array(wanted[name]) and is_array(now.get(name))):
                raise Peel(self, name)
        takes = {name: other for name in changed for other in changed if wanted[other].is_same_view(now[name])}
        if sorted(takes.values()) == changed and not self.plan.arrays:
            self.plan.takes = takes
        else:
            self.plan.arrays.update(changed)
        raise _Again

    def _copy_round(self) -> None:
        """Give each carried array its next value. All are read before any is written."""
        variables, moves = self.frame.variables, []
        for name in self.assigned:
            if name not in self.holders and self._is_held(view := variables.get(name)):
                assert isinstance(view, Tensor)
                variables[name] = copied(view)  # For whoever reads it after the loop: its holder is about to change.
                note_copy(name, view, variables[name])
        writes: list[tuple[Tensor, Tensor]] = []
        for name in sorted(self.plan.arrays):
            holder, array = self.holders[name], variables.get(name)
            if not isinstance(array, Tensor) or array.scalar:
                raise Peel(self, name)
            if holder.lacks_a_variant_of(array):
                self.plan.dtypes[name] = list(dict.fromkeys([*variants_of(array), *holder.copies]))
                raise _Again
            for copy, value in holder.next_copies(array):
                if not self._fits(name, value, copy):
                    raise Peel(self, name)
                if doubt_unless_alike(copy, value):
                    self.plan.shifting.add(name)
                    raise _Again
                supersede(name, value)
                moves.append((name, value, copy))
                writes.append((copy, copied(value)))
            writes += holder.next_flags(array)
        for target, snapshot in writes:
            self.recorder.write("rebind", target.extents, target.at(), snapshot.at())
        for move in moves:
            note_copy(*move)

    def _is_held(self, value: Any) -> bool:
        return isinstance(value, Tensor) and any(holder.holds(value) for holder in self.holders.values())

    def _fits(self, name: str, value: Tensor, holder: Tensor) -> bool:
        if (value.dtype, value.ndim) != (holder.dtype, holder.ndim):
            return False
        pairs = zip(value.extents, holder.extents, strict=True)
        return all(self.facts.require(f"carrying {name}", equal(*pair)) for pair in pairs)

    def _at_exit(self, name: str, phases: list[dict[str, Any]]) -> Any:
        if name in self.holders:
            return self.holders[name].load()
        if name in self.tallies:
            return self.tallies[name].result() if name in self.plan.tallies else self.tallies[name]
        if name in self.plan.takes:
            return Deferred(partial(self._after_turns, [places[name] for places in phases]))
        if name in self.initial:
            return self._at_start(name)
        if self.plan.takes or name not in self.frame.variables:
            return Unreadable(f"reading `{name}` after this loop")
        return Deferred(partial(self._last_value, name, self.frame.variables[name]))

    def _after_turns(self, arrays: list[Tensor]) -> Any:
        turns = self.facts.length(self.walk.count) % len(arrays)
        conditions = (
            condition_of(self.recorder, size(self.recorder, equal(turns, n), True)) for n in range(len(arrays))
        )
        possible = [(c, array) for c, array in zip(conditions, arrays, strict=True) if c.decided is not False]
        value = possible[-1][1]
        for condition, array in reversed(possible[:-1]):
            value = merge(self.recorder, condition, array, value)
        return value

    def _last_value(self, name: str, value: Any) -> Any:
        """What the last iteration left in a variable. There must be one."""
        refusal = Unsupported(
            f"reading `{name}` after the loop that assigns it", hint="Give it a value before the loop."
        )
        if not self.facts.require(f"reading {name} after its loop", self.walk.includes(self.walk.start)):
            raise refusal
        last = {self.iterator: self.walk.last}
        if isinstance(value, Deferred):
            # An inner loop's last value: it must have run in the last iteration of this one.
            scope = self.facts.scope
            if self.iterator in scope.iterators:
                raise refusal
            loops = (*scope.loops, SourceLoop(self.name, self.iterator, 1))
            checkpoint = len(self.recorder.operations)
            with self.facts.inside(replace(scope, loops=loops).where(equal(index(self.iterator), self.walk.last))):
                value = value.get()
            if len(self.recorder.operations) > checkpoint:
                raise refusal
        if isinstance(value, Unreadable) or self._is_held(value):
            raise refusal

        def in_the_last(part: Size | Tensor) -> Any:
            if isinstance(part, Size):
                return size(self.recorder, part.value.substitute(last), part.boolean)
            indices = [subscript for subscript in part.subscripts if isinstance(subscript, Index)]
            if len(indices) < len(part.subscripts) or any(self.iterator in n.variables for n in part.storage.extents):
                raise refusal
            part.storage.pinned = True
            extents, subscripts = (tuple(n.substitute(last) for n in each) for each in (part.extents, indices))
            return replace(part, extents=extents, subscripts=subscripts)

        if isinstance(value, Size | Tensor):
            return with_parts(value, in_the_last)
        if is_traced(value) or callable(value):
            raise refusal
        return value


def is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Size) and not value.boolean)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, Tensor) and a.is_same_view(b))
