"""A Python loop as a loop of the program: its body is traced once, and loop-carried variables get storage.

How each variable is carried is found by trial. The body is traced under a plan, and if it contradicts that, the trace
is rolled back and the plan revised:

    k += 2               an induction variable: an affine function of the iterator
    s += x[i]            a `ScalarPhi`, which widens until it holds every type and size that the body assigns
    a = a * 2            a copy that each iteration overwrites, or arrays that change places: see `carried_arrays`
    p = None at first    the first iteration is peeled
    state = step(state)  the leaves of a tree are variables: see `carried_trees`
"""

import ast
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from polysched.errors import Error, Unsupported
from polysched.frontend.limits import OverLimit, check_limit
from polysched.frontend.python.control.carried_arrays import CarriedArrays
from polysched.frontend.python.control.carried_trees import CarriedTrees, MoreLeaves
from polysched.frontend.python.control.conditions import Condition, condition_of, merge_variable
from polysched.frontend.python.control.last_values import last_value
from polysched.frontend.python.control.lists import is_worth_a_loop
from polysched.frontend.python.control.mixed_sums import MixedSum, TermTooLarge, is_mixed_sum, kinds_by_data
from polysched.frontend.python.control.phi_analysis import LoopPhis
from polysched.frontend.python.control.scalar_phis import PhiValue, WidenPhi
from polysched.frontend.python.control.stopping import Going, Stopping, stand_in
from polysched.frontend.python.control.variables import (
    UNASSIGNED,
    CallFrame,
    Deferred,
    PartlyAssigned,
    Peel,
    Retrace,
    Unreadable,
    resolved,
    supersede,
)
from polysched.frontend.python.syntax.ast_helpers import Names, assigned, contains
from polysched.frontend.python.syntax.exits import Loop
from polysched.frontend.python.syntax.function_info import only_summed
from polysched.frontend.tracing.conversions import read
from polysched.frontend.tracing.dtype_rules import Kind
from polysched.frontend.tracing.facts import Scope, SourceLoop
from polysched.frontend.tracing.iteration_spaces import IterationSpace
from polysched.frontend.tracing.queries import is_integer, is_number, is_same_value
from polysched.frontend.tracing.tracers import exact_index, new_array, size
from polysched.model.dtypes import BOOL
from polysched.model.expressions import IndexValue, test
from polysched.model.index import ZERO, Index, index, negation

_MAX_PEELED = 2


def trace_loop(
    frame: CallFrame,
    node: Loop,
    name: str,
    space: IterationSpace,
    body: Callable[[Any], object],
    stopping: Stopping | None = None,
) -> None:
    """Record the loop `name`. `body(item)` assigns the item to the loop's target and runs its statements."""
    recorder, facts = space.recorder, space.recorder.facts
    check_limit("nested loops", len(facts.scope.loops) + 1, recorder.file, node.lineno)
    for peeled in range(_MAX_PEELED + 1):
        if facts.proves(negation(space.is_entered)) or (stopping and stopping.entered is False):
            return
        loop = _LoopTracer(frame, node, name, space, body, stopping)
        try:
            first, unassigned = loop, [] if peeled else loop.unassigned
            varies = facts.depends_on_data(space.is_entered) or facts.varies(space.is_entered)
            enter = partial(facts.require, "a loop's first iteration", space.is_entered)
            if unassigned and (varies or enter()):
                if loop.assign_stand_ins():
                    loop = _LoopTracer(frame, node, name, space, body, stopping)
                elif enter():
                    raise Peel(loop, unassigned[0])
            loop.trace(may_peel=not peeled)
            if loop is not first:
                first.hide_stand_ins()
            return
        except Peel as change:
            if change.loop is not loop:
                raise
            # A loop that data bounds may well be empty.
            is_optional = change.optional or (facts.depends_on_data(space.is_entered) and loop.can_merge(change.name))
            if is_optional and not space.is_never_empty():
                return _unless_empty(frame, space, partial(trace_loop, frame, node, name, space, body, stopping))
            if peeled == _MAX_PEELED or not facts.require("a loop's first iteration", space.is_entered):
                construct = f"changing the kind, shape or dtype of `{change.name}` in a loop"
                hint = "Give it a value of its final shape and dtype before the loop."
                raise Unsupported(construct, hint=hint) from None
            loop.assert_entered(change.name)
        with facts.inside(replace(facts.scope)), loop.trees.peeled():
            body(space.at(space.start))
            stopping = stopping and replace(stopping, entered=stopping.goes_on().value(recorder))
        space = replace(space, start=space.start + space.step)


def _unless_empty(frame: CallFrame, space: IterationSpace, trace: Callable[[], None]) -> None:
    """Trace a loop under the condition that it has an iteration."""
    recorder, before = space.recorder, dict(frame.variables)
    runs = Condition(space.is_entered, negation(space.is_entered))
    with recorder.facts.inside(runs.side(recorder.facts.scope, True)):
        trace()
    for name, value in list(frame.variables.items()):
        frame.variables[name] = merge_variable(recorder, runs, name, value, before.get(name, UNASSIGNED))


class _LoopTracer:
    def __init__(
        self,
        frame: CallFrame,
        node: Loop,
        name: str,
        space: IterationSpace,
        body: Callable[[Any], object],
        stopping: Stopping | None,
    ) -> None:
        self.frame, self.space, self.body, self.stopping = frame, space, body, stopping
        self.entered = stopping.entered if stopping else True
        self.recorder, self.facts = space.recorder, space.recorder.facts
        self.name, self.iterator, self.node = name, self.facts.new_iterator(name), node
        info = frame.info
        live = info.read_first[node] | info.read_after[node] | info.captured
        rebound = assigned(node.body).difference(assigned([node.target] if isinstance(node, ast.For) else []))
        self.trees = CarriedTrees(self, frame, space, sorted(rebound & live))
        self._make_plan()

    def _make_plan(self) -> None:
        frame, node, space, stopping, leaves = self.frame, self.node, self.space, self.stopping, self.trees.leaves
        info = frame.info
        self.assigned = sorted({*info.assigned_in(node), *leaves}.difference(self.trees.variables))
        self.before = frame.variables | leaves
        own = assigned([node.target] if isinstance(node, ast.For) else [])
        later = info.read_after[node] | info.captured | leaves.keys()
        self.read_first = info.read_first[node] | (info.captured - own) | (stopping.carried if stopping else set())
        self.read_first |= frozenset(leaves)
        self.initial = self._incoming(
            self.read_first, later, frozenset(self.assigned) if stopping else info.may_keep[node]
        )
        # Which iteration of a loop that may stop assigns these last is not known, so they need a value to be carried.
        needed = info.read_after[node].difference(self.initial) if stopping else frozenset()
        lacking = (n for n in self.assigned if isinstance(self.before.get(n, UNASSIGNED), Unreadable | Deferred))
        self.unassigned = [name for name in lacking if name in needed]
        self.read_later = later
        # Whether all that it leaves behind is numbers, which have a value without it too.
        kept = (self.initial.get(name, self.before.get(name)) for name in self.assigned if name in later)
        self.may_be_skipped = all(is_number(value) or isinstance(value, PhiValue | MixedSum) for value in kept)
        self.outer = {name: old for name in self.assigned if isinstance(old := self.before.get(name), PhiValue)}
        self.phis = LoopPhis(space, self.entered, self.initial, self.outer)
        data_ends_it = stopping is not None or self.facts.depends_on_data(space.count)
        self.arrays = CarriedArrays(self, space, self.initial, data_ends_it)
        self.counters: dict[str, Index | None] = {}  # Each induction variable's step, once the body has shown it.
        self.sum_kinds: dict[str, list[Kind]] = {}  # The types that each mixed sum may have in the end.
        is_counted = node in info.exits.inductions and (not stopping or stopping.is_counted)
        counter = info.exits.inductions[node].name if is_counted else None
        for name, value in self.initial.items():
            if name == counter or (name in info.counters and is_integer(value) and not stopping):
                self.counters[name] = None
            elif is_number(value):
                self._carry_in_phi(name)
        if counter is not None:
            self.counters[counter] = index(space.step)
        self.mixed_sums: dict[str, MixedSum] = {}
        # A short loop has nothing to gain from another order, and so keeps Python's bits.
        has_loops = contains(node.body, Loop)
        self.only_summed = set(only_summed(node) - info.captured) if is_worth_a_loop(space) or has_loops else set()

    def _incoming(self, read_first: Names, read_later: Names, may_keep: Names) -> dict[str, Any]:
        """The values before the loop that can still be read, in its body or after it, of the names that it assigns."""
        values = {}
        for name in self.assigned:
            value = self.before.get(name, UNASSIGNED)
            if isinstance(value, PhiValue | MixedSum | Unreadable):
                continue
            is_read_later = name in read_later and not isinstance(value, Deferred)
            if name in read_first or (is_read_later and (name in may_keep or not self._is_never_empty())):
                with suppress(Unsupported):  # What an earlier loop left may never be read.
                    values[name] = resolved(value)
        return values

    def can_merge(self, name: str) -> bool:
        """Whether a variable needs no iteration to be of use after the loop."""
        return name not in self.read_later or is_number(self.initial.get(name))

    def assign_stand_ins(self) -> bool:
        """Give the `unassigned` variables values of the kinds that an iteration gives them, if it is sure to."""
        if not self.read_first.isdisjoint(self.unassigned):
            return False
        checkpoint = self.recorder.checkpoint()
        with self.facts.inside(self._with_an_iteration()), self.trees.peeled():
            self.body(self.space.at(self.space.start))
        values = {name: self.frame.variables.get(name) for name in self.unassigned}
        self._undo(checkpoint)
        stand_ins = {name: stand_in(self.recorder, value) for name, value in values.items()}
        if any(value is None for value in stand_ins.values()):
            return False
        self.frame.variables |= stand_ins
        return True

    def _with_an_iteration(self) -> Scope:
        return (
            replace(self.facts.scope) if self.space.is_never_empty() else self.facts.scope.where(self.space.is_entered)
        )

    def hide_stand_ins(self) -> None:
        """Where the loop has had no iteration, the `unassigned` variables are as before it."""
        if self._is_never_empty():
            return
        recorder, variables = self.recorder, self.frame.variables
        has_range = IndexValue(BOOL, self.space.is_entered)
        has_run = new_array(recorder, test("logical_and", has_range, read(recorder, self.entered, BOOL)), ())
        for name in self.unassigned:
            old = self.before.get(name)
            old = old if isinstance(old, Deferred | PartlyAssigned) else UNASSIGNED
            variables[name] = merge_variable(recorder, condition_of(recorder, has_run), name, variables[name], old)

    def assert_entered(self, name: str) -> None:
        if self.entered is not True:
            fault = f"no iteration gives `{name}` the value that it needs, in the loop"
            self.recorder.assertion(read(self.recorder, self.entered, BOOL), fault)

    def _is_never_empty(self) -> bool:
        return self.entered is True and self.space.is_never_empty()

    def _carry_in_phi(self, name: str) -> None:
        self.counters.pop(name, None)
        self.phis.give_layout(name, None)

    def trace(self, may_peel: bool) -> None:
        checkpoint = self.recorder.checkpoint()
        while True:
            try:
                self._attempt(may_peel)
                return self.trees.finish()
            except WidenPhi as widen:
                if (name := self.phis.name_of(widen.phi)) is None:
                    raise
                self._undo(checkpoint)
                if widen.layout is None:
                    raise Peel(self, name) from None
                self.phis.give_layout(name, widen.layout)
            except TermTooLarge as large:
                if large.name not in self.sum_kinds:
                    raise
                self._undo(checkpoint)
                del self.sum_kinds[large.name]
                self._carry_in_phi(large.name)
            except Peel:
                self._undo(checkpoint)
                raise
            except MoreLeaves:
                self._undo(checkpoint)
                self._make_plan()
            except Retrace:
                self._undo(checkpoint)
            except Error as error:
                unset = [name for name, value in self.initial.items() if value is None and name in self.read_first]
                if isinstance(error, OverLimit) or not (self.counters or (unset and may_peel)):
                    raise
                if not self.counters:  # Only later iterations may read it, as after `if i > 0`.
                    self._undo(checkpoint)
                    raise Peel(self, unset[0]) from None
                self._undo(checkpoint)  # The fault may be that of a wrong guess at a counter.
                for name in list(self.counters):
                    self._carry_in_phi(name)

    def _undo(self, checkpoint: Any) -> None:
        self.recorder.retry(checkpoint)
        self.frame.variables = dict(self.before)

    def _attempt(self, may_peel: bool) -> None:
        space, at, phis, arrays = self.space, index(self.iterator), self.phis, self.arrays
        self.mixed_sums = {name: old for name in self.assigned if isinstance(old := self.before.get(name), MixedSum)}
        for name, kinds in self.sum_kinds.items():
            self.mixed_sums[name] = MixedSum(self.recorder, name, self.initial[name], kinds)
        for name in sorted({*phis.layouts, *arrays.copied}):
            supersede(name, self.initial[name])
            if name in phis.layouts:
                phis.make_phi(name)
            else:
                arrays.make_phi(name)
        phases = arrays.find_phases()
        scope = space.scope(self.name, self.iterator, len(phases))
        if going := self.stopping and Going(self.recorder, self.stopping):
            scope = going.inside(scope)
            arrays.count_phases()
        phis.begin()
        since = len(self.recorder.operations)
        for phase, places in enumerate(phases):
            is_bounded = not self.stopping or self.stopping.is_counted
            inner = scope.where(space.includes(at + phase * space.step)) if phase and is_bounded else scope
            if phase and not self.facts.is_reachable(inner):
                continue
            done = (at - space.start) // space.step + phase
            with self.facts.inside(inner):
                starts = {name: self._at_start(name) for name in self.assigned}
            self.frame.variables = self.before | starts | places | self._counted(done)
            with self.facts.inside(inner):
                with self.trees.iteration():
                    self.body(space.at(at + phase * space.step))
                goes_on = going and going.test()
                for name in self.initial:
                    if isinstance(value := self.frame.variables.get(name), Deferred):
                        self.frame.variables[name] = value.load()
                self._check_counters(done)
                self._check_unchanged(phases[following := (phase + 1) % len(phases)])
                arrays.end_iteration(self.frame.variables, self.assigned, following)
                if going:
                    going.update(goes_on)
            phis.end(self.frame.variables)
        if not phis.settle():
            raise Retrace
        may_be_skipped = self.may_be_skipped and not self.trees.is_used
        if may_peel and (space.is_never_empty() or self.facts.example(space.is_entered)):
            # Once an iteration has run, such a variable has a value and a flag to carry.
            for name in filter(self._is_partly_assigned, self.assigned):
                if name in self.read_later and self.before.get(name, UNASSIGNED) is UNASSIGNED:
                    raise Peel(self, name)
        may_peel = may_peel and self.entered is True and (space.is_never_empty() or may_be_skipped)
        if may_peel and (unsettled := phis.worth_peeling()):
            raise Peel(self, unsettled, optional=True)
        self._find_mixed_sums(since)
        for name in self.assigned:
            self.frame.variables[name] = phis.after(name) if name in phis.heads else self._at_exit(name)
        if self.counters:
            self.frame.variables |= self._counted(self.facts.length(space.count))

    def _is_partly_assigned(self, name: str) -> bool:
        """Whether the body has left a variable with no value on some of its paths."""
        return isinstance(value := self.frame.variables.get(name), Unreadable) and value.peel is not None

    def _find_mixed_sums(self, since: int) -> None:
        """Revise the plan if only a sum's union type keeps its iterations in order."""
        phis, found = self.phis, {}
        for name in sorted(self.only_summed.intersection(phis.layouts)):
            if is_mixed_sum(phis.heads[name].phi, since):
                found[name] = kinds_by_data(self.recorder, phis.after(name))
        for name in filter(found.get, found):
            self.only_summed.remove(name)
            self.sum_kinds[name] = found[name]
        if any(found.values()):
            kept = {name: layout for name, layout in phis.layouts.items() if name not in self.sum_kinds}
            self.phis = LoopPhis(self.space, self.entered, self.initial, self.outer)
            for name, layout in kept.items():
                self.phis.give_layout(name, layout)
            raise Retrace

    def _counted(self, iterations: Index) -> dict[str, Any]:
        """The induction variables after this many iterations."""
        values = {}
        for name, step in self.counters.items():
            advance = (step or ZERO) * self.facts.polynomial(iterations)
            values[name] = size(self.recorder, exact_index(self.initial[name]) + advance)
        return values

    def _check_counters(self, done: Index) -> None:
        changed = False
        for name, start in self._counted(done).items():
            end, guess = self.frame.variables.get(name), self.counters[name]
            step = exact_index(end) - exact_index(start) if is_integer(end) else None
            if step is not None and self.facts.data_sizes.among(step):
                step = None
            if guess is None and step is not None and self.iterator not in step.variables:
                self.counters[name], changed = step, True
            elif step is None or step != guess:
                self._carry_in_phi(name)
                changed = True
        if changed:
            raise Retrace

    def _at_start(self, name: str) -> Any:
        if name in self.arrays.phis:
            return self.arrays.phis[name].load()
        if name in self.mixed_sums:
            return self.mixed_sums[name]
        if name in self.phis.heads:
            return self.phis.heads[name]
        return self.initial.get(name, Unreadable(f"reading `{name}` before it is assigned", peel=Peel(self, name)))

    def _check_unchanged(self, expected: dict[str, Any]) -> None:
        """Revise the plan if a variable that has no phi has changed."""
        now = self.frame.variables
        carried = {*self.arrays.phis, *self.mixed_sums, *self.phis.heads, *self.counters}
        wanted = {name: value for name, value in (self.initial | expected).items() if name not in carried}
        if changed := {name: value for name, value in wanted.items() if not is_same_value(value, now.get(name))}:
            self.arrays.revise(changed, now)

    def _at_exit(self, name: str) -> Any:
        if name in self.arrays.phis:
            return self.arrays.phis[name].load()
        if name in self.mixed_sums:
            return self.mixed_sums[name].result() if name in self.sum_kinds else self.mixed_sums[name]
        if name in self.arrays.swaps:
            return self.arrays.after_swaps(name)
        if name in self.initial:
            return self._at_start(name)
        if self._is_partly_assigned(name) and isinstance(old := self.before.get(name), Unreadable) and old.peel:
            return old  # The loop around may peel an iteration for it.
        if self.arrays.swaps or self.stopping or name not in self.frame.variables:
            return Unreadable(f"reading `{name}` after this loop", "Give it a value before the loop.")
        loop = SourceLoop(self.name, self.iterator, 1)
        return Deferred(partial(last_value, self.space, loop, self.arrays, name, self.frame.variables[name]))
