"""Run each innermost loop in vectors, if it carries no dependence, or only reductions that the tree declares.

    for j: y[j] = 2 * x[j]        ->      vector for j: y[j] = 2 * x[j]

A reduction gets an accumulator for each lane, and checks are deferred until the loop has ended. A loop that has to stay
serial keeps its running results in variables.
"""

from collections.abc import Iterable, Iterator, Sequence

from polysched.analysis.dependences import carried
from polysched.analysis.folds import update_of
from polysched.lower.addresses import Memory
from polysched.lower.cpu.accumulators import with_accumulators
from polysched.lower.cpu.checks import defer_checks
from polysched.lower.cpu.loop_nest import LoopNest
from polysched.lower.cpu.nodes import Vectors, bodies_in, descendants, loops_in, map_innermost, may_fault, recast
from polysched.lower.cpu.scalar_promotion import promote_scalars
from polysched.lower.ir import Declare, For, If, Let, Node
from polysched.model.expressions import Element
from polysched.model.index import TRUE, Index
from polysched.model.marks import Reduce
from polysched.model.ranges import Ranges
from polysched.model.state import State
from polysched.model.statements import Assign, elements
from polysched.model.tree import Loop, Mark
from polysched.polyhedra.context import if_possible


def vectorize_loops(nodes: Iterable[Node], nest: LoopNest, memory: Memory) -> tuple[Node, ...]:
    def vectorized(loop: For, ranges: Ranges) -> Sequence[Node]:
        if loop.may_leave:
            return promote_scalars(loop, memory)
        if loop.unroll or _indexes_a_buffer(loop, memory):
            return [loop]
        if (reductions := _reductions(nest.state, nest.loops[loop.variable])) is None:
            return promote_scalars(loop, memory)
        if not may_fault(loop.body):
            if reductions:
                return with_accumulators(loop, reductions, memory, ranges) or [loop]
            return [recast(loop, Vectors)]
        if (deferred := defer_checks(loop, memory)) is None:
            return [loop]
        flags, before, unchecked, after = deferred
        if not reductions and not needs_fence(unchecked):
            # GCC puts a fold of integers in vectors by itself, and spares a short loop the cost of accumulators.
            return [*before, unchecked, *after]
        folded = with_accumulators(unchecked, {*reductions, *flags}, memory, ranges)
        return [loop] if folded is None else [*before, *folded, *after]

    return map_innermost(nodes, nest.state.sizes.ranges, vectorized)


def _indexes_a_buffer(loop: For, memory: Memory) -> bool:
    """GCC keeps a buffer of one iteration in vectors only if its size and its subscripts are constants."""
    buffers = {node.array.name for node in descendants(loop.body) if isinstance(node, Declare)}
    addresses = [x.subscripts[0] for x in elements(bodies_in(loop.body)) if x.array in buffers]
    sizes = [memory.arrays[name].size for name in buffers]
    return not all(isinstance(x, Index) and x.is_constant for x in (*addresses, *sizes))


def _reductions(state: State, loop: Loop) -> set[str] | None:
    """The declared reductions that `loop` carries. None if it carries anything else."""
    places = state.places_under(loop)
    above = (node for node, _ in places[0].path if isinstance(node, Mark) and loop in node.contents.nodes)
    declared = {mark.label.array for mark in above if isinstance(mark.label, Reduce)}
    for place in places:  # A scan reads the running value, and lanes would reorder a product.
        statement = state.statements[place.leaf.statement]
        update = update_of(statement.body)
        free = update.target.array if update and not update.operator.keeps_order(state.fastmath) else None
        declared -= {access.array for access in statement.accesses} - {free}
    found = set()
    with if_possible():
        for edge in carried(state, [loop]):
            if edge.dependence.storage not in declared:
                return None
            found.add(edge.dependence.storage)
        return found
    return None


def needs_fence(loop: For) -> bool:
    """Whether to keep GCC from vectors. Release 12.2 puts masked loads in the wrong lanes, unless they are contiguous.

    It may also unroll an inner loop whole, with its tests, and then put the loop around it in vectors.
    """
    if loops_in(loop.body):
        return True
    addresses = [element.subscripts[0] for element in under_conditions(loop.body)]
    if not isinstance(loop, Vectors):
        return bool(addresses)
    moving = [loop.variable, *(node.variable for node in descendants(loop.body) if isinstance(node, Let))]
    slopes = (x.slope(name) if isinstance(x, Index) else None for x in addresses for name in moving)
    return any(slope is None or (slope.is_constant and abs(slope.constant * loop.step) > 1) for slope in slopes)


def under_conditions(nodes: Iterable[Node]) -> Iterator[Element]:
    """The elements that are loaded or stored only if a test of the indices holds."""
    for node in nodes:
        for body in bodies_in([node]):
            always = not isinstance(node, If) and isinstance(body, Assign) and body.target.guard == TRUE
            yield from (element for element in elements([body]) if not always or element.guard != TRUE)
