"""Let the iterations of a serial loop reuse one temporary, where each had its own."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile

from polysched.analysis.accesses import touch
from polysched.analysis.accumulation import subscripts_in_loops
from polysched.analysis.liveness import counts, private_loops, users
from polysched.analysis.spans import outer_names
from polysched.lower.addresses import contracted
from polysched.lower.gpu.kernel_regions import KernelRegion
from polysched.model.arrays import Array
from polysched.model.marks import Stage
from polysched.model.state import State
from polysched.model.tree import THREADS, Loop, Mark, Node, labels_under, shared_loops
from polysched.polyhedra.sets import OUT, union


def contract_arrays(state: State) -> State:
    """Drop the axes of temporaries that only count the outermost serial loops, across which no value lives.

    for t                           for t
      for i: s[t, i] = ...    ->      for i: s[i] = ...
      for i: ... = s[t, i]            for i: ... = s[i]

    The result keeps the old dependences. Those that contraction adds are met by the order of launches, or else by the
    barriers of a single block, which are placed from the accesses themselves.
    """
    arrays, statements = dict(state.arrays), dict(state.statements)
    for array in state.arrays.values():
        if array.role != "temporary" or not array.shape or not (places := users(state, array.name)):
            continue
        above = takewhile(_is_serial, (node for node, _ in places[0].path))
        serial = [node for node in above if isinstance(node, Loop) and all(place.is_under(node) for place in places)]
        using = [state.statements[place.leaf.statement] for place in places]
        accesses = [(statement, a) for statement in using for a in statement.accesses if a.array == array.name]
        axes = range(len(array.shape))
        # The subscripts are looked at first, which spares isl the arrays that have no such axis.
        if not any(counts(x.dims[0], axis, accesses) for x in serial for axis in axes):
            continue
        serial = serial[: len(private_loops(state, array.name))]
        kept = [axis for axis in axes if not any(counts(x.dims[0], axis, accesses) for x in serial)]
        if len(kept) == len(array.shape):
            continue
        arrays[array.name], change = contracted(array, kept)
        for name in {place.leaf.statement for place in places}:
            statements[name] = statements[name].with_elements(change)
    return replace(state.reordered(state.tree), arrays=arrays, statements=statements)


def contract_in_blocks(state: State, region: KernelRegion, names: Iterable[str]) -> State:
    """The same for serial loops inside a kernel's blocks, and those of its temporaries `names` that are its own.

    for b, on blocks                    for b, on blocks
      for t                               for t
        for i: s[t, b, i] = ...   ->        for i: s[b, i] = ...

    Blocks may be at different iterations, so each must still have elements of its own. If none changes, it is `state`.
    """
    arrays, statements = dict(state.arrays), dict(state.statements)
    staged = {label.array for label in labels_under(region.nodes, Stage)}
    for array in (state.arrays[name] for name in names if name not in staged):
        if len(kept := _axes_beside_serial_loops(state, region, array)) < len(array.shape):
            arrays[array.name], change = contracted(array, kept)
            for name in {place.leaf.statement for place in users(state, array.name)}:
                statements[name] = statements[name].with_elements(change)
    if arrays == state.arrays:
        return state
    return replace(state.reordered(state.tree), arrays=arrays, statements=statements)


def _axes_beside_serial_loops(state: State, region: KernelRegion, array: Array) -> list[int]:
    """All of them, unless one iteration of some serial loops around threads uses one value along the others."""
    every, places = [*range(len(array.shape))], users(state, array.name)
    shared = shared_loops(*places)
    serial = [x for x in shared if x.is_serial and x not in region.host and not x.contents.bindings.isdisjoint(THREADS)]
    if not serial or not (serial := [loop for loop in serial if loop in private_loops(state, array.name)]):
        return every
    uses = [(at, a) for at in places for a in state.statements[at.leaf.statement].accesses if a.array == array.name]
    if any(access.element is None for _, access in uses):
        return every
    rows = [subscripts_in_loops(state, at, access.element.subscripts) for at, access in uses if access.element]
    counters = {*outer_names(serial), *state.sizes.names}
    kept = []
    for axis, (first, *others) in enumerate(zip(*rows, strict=True)):
        if first is None or first.is_constant or not first.variables <= counters or set(others) - {first}:
            kept.append(axis)

    at_once = [loop for loop in shared[: shared.index(serial[-1])] if not loop.is_serial]
    owned = []
    for place, access in uses:
        elements = touch(state.statements[place.leaf.statement], access, array).relation
        for axis in (axis for axis in reversed(every) if axis not in kept):
            elements = elements.project_out(OUT, axis, 1)
        owned.append(place.times(at_once).reverse().apply_range(elements))  # [block] -> [element]
    return kept if state.sizes.given(union(owned)).is_injective() else every


def _is_serial(node: Node) -> bool:
    """Whether it is a sequence or a serial loop. A mark ends the search: a kernel of many blocks may start there."""
    return not (node.binding or node.vector) if isinstance(node, Loop) else not isinstance(node, Mark)
