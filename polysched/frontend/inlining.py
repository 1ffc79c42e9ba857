"""Which recorded operations become statements. Dead ones go, and a nameless temporary is inlined into its one reader.

    %1 = a * b
    %2 = %1 + c        ->        y = a * b + c
    y[...] = %2

A value stays in a statement of its own if it has a name or several readers, or if a write comes between.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping

from polysched.frontend.tracing.builders import guarded
from polysched.frontend.tracing.recorder import Operation, Recorder, TensorStorage, axes, backward_slice, by_axis
from polysched.model.expressions import Apply, Checked, Element, Expression, substitute
from polysched.model.index import Index

# A subscript with cases, as a roll or a padding has, mentions its position twice, so a chain of them doubles in length.
_MOST_PIECEWISE = 5


def live_operations(
    recorder: Recorder, results: Collection[str], memory: Mapping[str, str]
) -> tuple[list[Operation], set[str]]:
    """The operations that reach an argument or a result, and the storage that they touch."""
    overwritten = _overwritten(recorder, memory)
    operations = [each for each in recorder.operations if each not in overwritten and not _stores_nothing(each)]
    effects = [key for key, storage in recorder.storage.items() if storage.is_argument or storage.has_effect]
    live = backward_slice([*effects, *results], operations)
    return [operation for operation in operations if operation.target.array in live], live


def _stores_nothing(operation: Operation) -> bool:
    return operation.kind == "store" and any(
        extent.is_constant and extent.constant <= 0 for extent in operation.extents
    )


def _overwritten(recorder: Recorder, memory: Mapping[str, str]) -> set[Operation]:
    """The writes that a store to the whole array follows with no read between, as in `y = zeros(n); y[:] = x`."""
    unread: dict[str, list[Operation]] = defaultdict(list)
    dead: set[Operation] = set()
    for operation in recorder.operations:
        for key in operation.reads:
            unread.pop(memory.get(key, key), None)
        storage = recorder.storage[operation.target.array]
        earlier = unread[memory.get(storage.key, storage.key)]
        is_whole = operation.extents == storage.extents and operation.target.subscripts == axes(len(storage.extents))
        if operation.kind == "store" and operation.predicate is None and is_whole:
            dead.update(old for old in earlier if old.scope is operation.scope and old.target.array == storage.key)
            earlier.clear()
        if operation.kind != "update":
            earlier.append(operation)
    return dead


def inlined_definitions(
    operations: list[Operation],
    storage: Mapping[str, TensorStorage],
    results: Collection[str],
    memory: Mapping[str, str],
) -> dict[str, Operation]:
    """The definitions that go into the statements that read them, by their storage."""
    writes = defaultdict(list)
    for position, operation in enumerate(operations):
        writes[memory.get(operation.target.array, operation.target.array)].append(position)

    def may_inline(operation: Operation) -> bool:
        held = storage[operation.target.array]
        return operation.kind == "define" and len(writes[held.key]) == 1 and not held.pinned and held.key not in results

    # What needs no load costs nothing to repeat, and is the same wherever it stands.
    free: dict[str, Operation] = {}
    for operation in filter(may_inline, operations):
        held = storage[operation.target.array]
        stays = held.name is not None and held.extents and not held.superseded
        faults = any(isinstance(node, Checked) for node in operation.nodes)
        if not stays and not faults and all(key in free for key in operation.loads):
            free[held.key] = operation

    def fits(position: int, operation: Operation, reader: int) -> bool:
        """Whether `operation` would read the same values, and no more often, inside the statement at `reader`."""
        held = storage[operation.target.array]
        if (held.name is not None and not held.superseded) or operations[reader].scope.loops != operation.scope.loops:
            return False
        if held.reused and any(isinstance(node, Apply) and node.operation != "cast" for node in operation.nodes):
            return False
        end = reader + (operations[reader].kind == "update")
        places = (writes[memory.get(key, key)] for key in operation.reads)
        return all(bisect_right(at, position) == bisect_right(at, end - 1) for at in places)

    chosen, piecewise_depth = dict(free), Counter[str]()
    readers: dict[str, set[int]] = defaultdict(set)
    for position, operation in reversed(list(enumerate(operations))):
        key, statement = operation.target.array, position
        if key in free:
            continue
        single = may_inline(operation) and len(readers[key]) == 1 and piecewise_depth[key] <= _MOST_PIECEWISE
        if single and fits(position, operation, min(readers[key])):
            chosen[key], statement = operation, min(readers[key])
        for load in (node for node in operation.nodes if isinstance(node, Element)):
            is_piecewise = any(isinstance(subscript, Index) and any(subscript.calls()) for subscript in load.subscripts)
            inherited = piecewise_depth[key] if key in chosen else 0
            piecewise_depth[load.array] = max(piecewise_depth[load.array], inherited + is_piecewise)
        for source in operation.reads:
            readers[source].add(statement)
            storage[source].reused |= key in chosen and storage[key].reused
    return chosen


def expand(
    operation: Operation,
    definitions: Mapping[str, Operation],
    finish: Callable[[Expression], Expression] = lambda node: node,
    change: Callable[[Index], Index] = lambda value: value,
) -> list[Expression]:
    """The target, the value and any predicate of `operation`, with `definitions` in place of their loads.

    Each index then gets `change`, and each node `finish`.
    """
    roots = [operation.target, operation.value, *([] if operation.predicate is None else [operation.predicate])]
    done: dict[Expression, Expression] = {}
    bodies: dict[Expression, Expression] = {}
    stack = list(roots)
    while stack:
        if (node := stack[-1]) in done:
            stack.pop()
        elif isinstance(node, Element) and node.array in definitions:
            if node not in bodies:
                bodies[node] = _instance(definitions[node.array], node)
            if bodies[node] in done:
                done[node] = done[bodies[node]]
            else:
                stack.append(bodies[node])
        elif missing := [child for child in node.children if child not in done]:
            stack += missing
        else:
            done[node] = finish(node.rebuilt(done.__getitem__, change))
    return [done[root] for root in roots]


def _instance(definition: Operation, load: Element) -> Expression:
    value, rank = definition.value, len(load.subscripts)
    if load.subscripts != axes(rank):
        point = [subscript for subscript in load.subscripts if isinstance(subscript, Index)]
        value = substitute(value, by_axis(point))
    return guarded(value, load.guard)
