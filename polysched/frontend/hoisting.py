"""Move work out of the loops that do not change it, where a handler has asked for that.

    for i in range(n):                              is_sorted = (table[:-1] <= table[1:]).all()
        k[i] = np.searchsorted(table, x[i])   ->    for i in range(n): ...

Whether a loop writes to what the work reads is known only once all of it has been traced.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import islpy as isl

from polysched.frontend.tracing.facts import Scope, SourceLoop
from polysched.frontend.tracing.recorder import Operation, Recorder
from polysched.model.affine import from_set
from polysched.model.expressions import variables_of


def hoisted(recorder: Recorder, operations: list[Operation], memory: Mapping[str, str]) -> list[Operation]:
    """`operations` with each hoistable run before the outermost loop that leaves it the same."""
    for run in recorder.hoistable_runs:
        block = [operation for operation in operations if operation in run]
        if not block:
            continue
        scope, others = block[0].scope, [operation for operation in operations if operation not in run]
        depth = len(scope.loops)
        while depth and _is_invariant(block, scope.loops[depth - 1], others, memory):
            depth -= 1
        if depth < len(scope.loops):
            start = next(n for n, operation in enumerate(operations) if scope.loops[depth] in operation.scope.loops)
            outer = _outside(scope, depth)
            for operation in block:
                recorder.storage[operation.target.array].scope = outer
            operations = [*others[:start], *(replace(operation, scope=outer) for operation in block), *others[start:]]
    return operations


def _is_invariant(
    block: Sequence[Operation], loop: SourceLoop, others: Sequence[Operation], memory: Mapping[str, str]
) -> bool:
    """Whether `block` would compute the same in each iteration of `loop`, and nothing else there writes its results."""
    written = {memory.get(other.target.array, other.target.array) for other in others if loop in other.scope.loops}
    for operation in block:
        touched = (memory.get(key, key) for key in (*operation.reads, operation.target.array))
        variables = variables_of(operation.value).union(*(extent.variables for extent in operation.extents))
        if loop.iterator in variables or not written.isdisjoint(touched):
            return False
    return True


def _outside(scope: Scope, depth: int) -> Scope:
    """The iterations of the first `depth` loops in which `scope` is reached."""
    reached = scope.domain.project_out(isl.dim_type.set, depth, len(scope.loops) - depth)
    return Scope(scope.loops[:depth]).where(from_set(reached, scope.iterators[:depth]))
