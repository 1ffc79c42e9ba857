"""Let the iterations of a serial loop reuse one temporary, where each had its own."""

from dataclasses import replace
from itertools import takewhile

from polysched.analysis.liveness import counts, private_loops, users
from polysched.lower.addresses import contracted
from polysched.model.state import State
from polysched.model.tree import Loop, Mark, Node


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
        serial = serial and serial[: len(private_loops(state, array.name))]
        using = [state.statements[place.leaf.statement] for place in places]
        accesses = [(statement, a) for statement in using for a in statement.accesses if a.array == array.name]
        kept = [axis for axis in range(len(array.shape)) if not any(counts(x.dims[0], axis, accesses) for x in serial)]
        if len(kept) == len(array.shape):
            continue
        arrays[array.name], change = contracted(array, kept)
        for name in {place.leaf.statement for place in places}:
            statements[name] = statements[name].with_elements(change)
    return replace(state.reordered(state.tree), arrays=arrays, statements=statements)


def _is_serial(node: Node) -> bool:
    """Whether it is a sequence or a serial loop. A mark ends the search: a kernel of many blocks may start there."""
    return not (node.binding or node.vector) if isinstance(node, Loop) else not isinstance(node, Mark)
