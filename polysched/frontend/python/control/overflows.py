"""Unrolling for the sake of ints that only Python can compute.

    factorial = 1
    for k in range(1, 50):
        factorial *= k
        out += x**k / factorial

As a loop of the program this raises, since 34! has more than 128 bits. Unrolled, each factorial is a constant. But that
is slow to compile, and holds for one trip count only. So a function is first traced with its loops, and each loop's
operations are evaluated on the example's sizes, to predict which checks fail. Whatever data goes into is unknown, and
so is what an inner loop changes. Only if such a check is still in the finished program does `trace` start again, with
that loop unrolled. If that does not work, the first trace stands.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from polysched.analysis.evaluation import value_of
from polysched.frontend.tracing.facts import SourceLoop
from polysched.frontend.tracing.python_ints import TOO_WIDE
from polysched.frontend.tracing.recorder import Operation, Overflow, Recorder, backward_slice
from polysched.model.expressions import Apply, Checked, Element, Expression, IndexValue, Scalar, postorder
from polysched.model.index import Index, at_least, index
from polysched.model.sizes import Requirement

# What Python does not raise for: the second gives a float.
_AVOIDABLE = (TOO_WIDE, "an integer is raised to a negative power")


def predict_overflows(recorder: Recorder, since: int, place: str, count: Index, most: int) -> None:
    """Note what overflows in the loop at `place`, whose operations start at `since`, if it is short enough to unroll.

    It has `count` iterations, and may be unrolled to `most`. If only more iterations than the example's would overflow,
    it is required to have no more, so that `jit` traces again for those.
    """
    facts, operations = recorder.facts, recorder.operations[since:]
    iterations = facts.example(count)
    if iterations is None or iterations > most or not any(map(_checks, operations)):
        return
    run = _ConstantEvaluator(recorder)
    run.all(operations, iterations if count.is_constant else most)
    symbols = facts.sizes.expand(count).variables | run.symbols
    for fault, safe in run.faults.items():
        if safe < iterations:
            recorder.overflows.add(Overflow(fault, place, symbols))
    if later := [safe for safe in run.faults.values() if safe >= iterations and not count.is_constant]:
        facts.demand(Requirement(at_least(min(later), count), f"a Python int in the loop at {place}"))


def _checks(operation: Operation) -> list[Checked]:
    return [node for node in operation.nodes if isinstance(node, Checked) and node.message.startswith(_AVOIDABLE)]


class _ConstantEvaluator:
    """None stands for a value that is unknown."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.facts = recorder, recorder.facts
        self.depth = len(self.facts.scope.loops)
        self.memory: dict[str, Any] = {}
        self.iterators: dict[str, int] = {}
        self.iteration = self.decided_checks = 0
        self.faults: dict[str, int] = {}  # Each with the number of iterations that come before it.
        self.symbols: set[str] = set()

    def all(self, operations: Sequence[Operation], most: int) -> None:
        checking = {operation.target.array for operation in operations if _checks(operation)}
        needed = backward_slice(checking, operations)
        operations = [operation for operation in operations if operation.target.array in needed]
        for loops, group in itertools.groupby(operations, lambda each: each.scope.loops[self.depth :][:1]):
            if loops:
                self._loop(loops[0], list(group), most)
            else:
                for operation in group:
                    self._perform(operation)

    def _loop(self, loop: SourceLoop, body: Sequence[Operation], most: int) -> None:
        if loop.span is None:
            return
        start = self._index(loop.span[loop.step < 0])
        # These are left out, so that the run can go on past the example's last iteration.
        bounds = at_least(index(loop.iterator), loop.span[0]), at_least(loop.span[1], index(loop.iterator))
        for self.iteration in range(most):
            self.iterators = {} if start is None else {loop.iterator: start + self.iteration * loop.step}
            self.decided_checks = 0
            for operation in body:
                self._perform(operation, bounds)
            if self.iteration and not self.decided_checks:
                break
        self.iteration, self.iterators = 0, {}

    def _perform(self, operation: Operation, bounds: Sequence[Index] = ()) -> None:
        scope, key = operation.scope, operation.target.array
        conditions = scope.conditions[len(self.facts.scope.conditions) :]
        holds = [self._index(condition) for condition in conditions if condition not in bounds]
        if operation.predicate is not None and operation.predicate is not self.facts.scope.predicate:
            holds.append(self._value(operation.predicate))
        if any(truth is not None and not truth for truth in holds):
            return
        is_certain = len(scope.loops) <= self.depth + 1 and all(truth is not None for truth in holds)
        value = self._value(operation.value)
        is_known = not operation.target.subscripts and (is_certain or operation.kind == "define")
        self.memory[key] = value if is_known else None

    def _index(self, value: Index) -> int | None:
        value = self.facts.sizes.expand(value)
        values = {**self.facts.examples, **self.iterators}
        if not value.variables.issubset(values):
            return None
        self.symbols |= value.variables.difference(self.iterators)
        return int(value.evaluate(values))

    def _value(self, root: Expression) -> Any:
        known: dict[Expression, Any] = {}
        for node in postorder([root]):
            known[node] = self._node(node, known)
        return known[root]

    def _node(self, node: Expression, known: dict[Expression, Any]) -> Any:
        match node:
            case Element():
                if node.array not in self.memory:  # It was made before the loop.
                    written_out = self.recorder.inlined(node)
                    self.memory[node.array] = None
                    self.memory[node.array] = self._value(written_out)
                return self.memory[node.array]
            case IndexValue():
                found = self._index(node.value)
                return None if found is None or found.bit_length() > 63 else node.dtype.type(found)
            case Checked():
                return known[node.value] if self._passes(node, known) else None
        if isinstance(node, Scalar) or any(known[child] is None for child in node.children):
            return None
        return value_of(node, known, {}, {})

    def _passes(self, check: Checked, known: dict[Expression, Any]) -> bool:
        valid = known[check.valid]
        if valid is None and isinstance(check.valid, Apply) and check.valid.operation == "logical_or":
            valid = known[check.valid.operands[0]]  # It is on a branch that data may take.
        if valid is not None and check.message.startswith(_AVOIDABLE):
            self.decided_checks += 1
            if not valid:
                self.faults.setdefault(check.message, self.iteration)
        return bool(valid)
