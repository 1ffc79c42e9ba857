"""Lower one kernel."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from polysched.analysis.accumulation import accumulation, unmarked
from polysched.analysis.dependences import edges
from polysched.analysis.spans import keeping
from polysched.errors import IllegalSchedule
from polysched.lower.gpu.barriers import with_barriers
from polysched.lower.gpu.early_loads import loads_first
from polysched.lower.gpu.isolation import Isolation
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.memory.padding import without_guards
from polysched.lower.gpu.memory.pipelines import pipelined, resident_blocks
from polysched.lower.gpu.memory.promote import Promoter
from polysched.lower.gpu.regions import MOST_SERIAL_STATEMENTS, KernelRegion, regions
from polysched.lower.gpu.thread_mapping import ThreadMapping, is_spread
from polysched.lower.lowered import Item, Items, LoweredKernel, SerialLoop, Work, kernel_context, works
from polysched.model.arrays import Array, room
from polysched.model.expressions import Element
from polysched.model.index import Index
from polysched.model.marks import Pack, Pipeline, Reduce, Stage, Tensorize
from polysched.model.ranges import Ranges
from polysched.model.state import State, memoized
from polysched.model.statements import accesses_of, elements
from polysched.model.tree import Leaf, Loop, Mark, Node, Place, children, marks_under, walk
from polysched.polyhedra.sets import union
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.lower.gpu.interior import interior
    from polysched.lower.gpu.memory.banks import padded
    from polysched.lower.gpu.memory.panels import packed
    from polysched.lower.gpu.reductions.combine import combined
    from polysched.lower.gpu.reductions.scan import scanned
    from polysched.lower.gpu.reductions.thread_group import ThreadGroup
    from polysched.lower.gpu.tensor.product import Product
    from polysched.lower.gpu.tensor.warpgroups import multiplied_in_groups
    from polysched.lower.gpu.tensor.warps import multiplied

_EXPANDED = Stage, Reduce, Pack, Pipeline, Tensorize
# Each temporary is looked for in each statement. Past so many such pairs, they all stay in global memory.
MOST_SEARCHED = 1_000_000
# In a program of more arrays than this, so do those of the short kernels that have one thread.
MOST_ARRAYS = 400


def check_kernels(state: State, places: Iterable[Place]) -> None:
    """Raise what lowering would, for the bindings and marks of the kernels that hold `places`.

    A later binding may yet share out a copy that is too large for registers, so that is left to `check_registers`.
    """
    changed = {place.leaf for place in places}
    for region in regions(state.tree):
        if any(not changed.isdisjoint(node.contents.leaves) for node in region.nodes):
            _checked_allocator(state, region)


def check_registers(before: State, after: State) -> None:
    """Raise `DeviceLimit` if a kernel that `before` lacks has a copy which, as it is bound now, fits no thread."""
    for region in regions(after.tree):
        if not before.tree.contents.nodes.issuperset(region.nodes) and (allocator := _checked_allocator(after, region)):
            allocator.registers()


@memoized
def _checked_allocator(state: State, region: KernelRegion) -> Allocator | None:
    """The buffers that a kernel's marks ask for, if it has such marks. Raises unless it can be lowered."""
    nodes = [node for top in region.nodes for node in walk(top)]
    has_marks = any(isinstance(node, Mark) and isinstance(node.label, _EXPANDED) for node in nodes)
    if not has_marks and not any(map(is_spread, region.nodes)):
        return None
    mapping = ThreadMapping(state, region)
    mapping.check()
    if not has_marks:
        return None
    resident_blocks(mapping)
    promoter = Promoter(mapping)
    _items(region.nodes, promoter)
    promoter.allocator.shared()
    return promoter.allocator


def lower_kernel(state: State, region: KernelRegion) -> LoweredKernel | None:
    """Bind, promote, place barriers, isolate full tiles. None if the kernel has nothing to do."""
    mapping = ThreadMapping(state, region)
    mapping.check()
    promoter = Promoter(mapping)
    items = _items(region.nodes, promoter)
    if not items:
        return None
    bodies = [work.bodies[0] for work, _ in works(items)]
    written = dict.fromkeys(access.array for body in bodies for access in accesses_of(body) if access.writes)
    temporaries = [state.arrays[x] for x in written if x in state.arrays and state.arrays[x].role == "temporary"]
    is_leftover = not mapping.axes and len(state.arrays) > MOST_ARRAYS and len(bodies) <= 2 * MOST_SERIAL_STATEMENTS
    for array in () if is_leftover or len(temporaries) * len(bodies) > MOST_SEARCHED else temporaries:
        items = promoter.contract(items, array)
    items = without_guards(loads_first(items, promoter.allocator.buffers), mapping, promoter.allocator)
    shared, registers = _padded_shared(items, mapping, promoter.allocator), promoter.allocator.registers()

    where = union(keeping(work.where, [*state.sizes.names, *mapping.host]) for work, _ in works(items))
    kernel = LoweredKernel(items, where.remove_divs().coalesce(), mapping.host, mapping.axes, (*shared, *registers))
    kernel = replace(
        kernel, strided=_beyond_grid(state, kernel), starts=tuple((name, at) for at, name in mapping.starts.items())
    )
    kernel = replace(kernel, resident=resident_blocks(mapping), dynamic=promoter.allocator.dynamic)
    if mapping.thread_variables:
        unsettled = [buffer for buffer in shared if buffer.name not in promoter.allocator.self_managed]
        items = with_barriers(items, mapping, [*unsettled, *_exchanged(promoter, items)], repeats=bool(kernel.strided))
    held = {buffer.name for buffer in registers}
    lanes = Isolation(kernel_context(state, kernel), held, {*mapping.thread_variables, *state.sizes.names})
    items = _unrolled(items, held)
    if promoter.allocator.windows and (found := interior(state, kernel, items)):
        kernel = replace(kernel, interior=(found[0], lanes.isolated(found[1])))
    return replace(kernel, body=lanes.isolated(items))


def _items(nodes: Iterable[Node], promoter: Promoter) -> Items:
    """Bound loops vanish here: their variables are the thread's own."""
    mapping, state = promoter.mapping, promoter.state
    items: list[Item] = []
    for node in nodes:
        marks, below = unmarked(node)
        earlier = set(promoter.allocator.buffers)
        body = _items([below] if marks else children(node), promoter)
        if isinstance(node, Leaf) and not state.sizes.given(node.instances).is_empty():
            (place,) = state.places_under(node)
            where, iterators = mapping.in_variables(place)
            body = (
                Work((state.statements[node.statement].substituted(iterators).body,), where, (*mapping.lanes[place],)),
            )
        elif isinstance(node, Loop) and body and any(isinstance(label, Pipeline) for label in marks_under(node)):
            fresh = promoter.allocator.buffers.keys() - earlier
            body = pipelined(body, node, mapping, promoter.allocator, fresh)
        elif isinstance(node, Loop) and body:
            for variable in reversed(mapping.serial.get(node, ())):
                body = (SerialLoop(variable, body, node.unroll),)
        elif isinstance(node, Mark) and isinstance(node.label, Stage) and body:
            body = promoter.stage(body, node, node.label)
        elif isinstance(node, Mark) and isinstance(node.label, Tensorize) and body:
            expand = multiplied_in_groups if node.label.instruction == "wgmma" else multiplied
            body = expand(Product(mapping, node, node.label), promoter.allocator)
        elif isinstance(node, Mark) and isinstance(node.label, Pack) and body:
            body = packed(body, node, mapping, promoter.allocator)
        elif marks and body and is_spread(below):
            body = _reduced(body, marks, promoter)
        items += body
    return tuple(items)


def _reduced(items: Items, marks: list[Mark], promoter: Promoter) -> Items:
    """Reductions that are marked together combine together, behind one barrier."""
    group, plain = ThreadGroup(promoter.mapping, promoter.allocator, marks[0]), []
    below = (node.label for node in walk(marks[-1].child) if isinstance(node, Mark))
    inner = {label.array for label in below if isinstance(label, Stage | Reduce)}
    for array in dict.fromkeys(mark.label.array for mark in marks if isinstance(mark.label, Reduce)):
        if array in inner:
            raise IllegalSchedule(f"cannot stage or reduce {array} inside its own reduction", array=array)
        if accumulation(promoter.state, marks[0], array).readers:
            items = scanned(items, group, array)
        else:
            plain.append(array)
    return combined(items, group, plain)


def _elements(items: Iterable[Item]) -> list[Element]:
    return elements(body for work, _ in works(items) for body in work.bodies)


def _padded_shared(items: Items, mapping: ThreadMapping, allocator: Allocator) -> list[Array]:
    """The buffers in shared memory, padded against bank conflicts if there is room."""
    plain = allocator.shared()
    roomy = [buffer if buffer.name in allocator.self_managed else padded(buffer, items, mapping) for buffer in plain]
    return roomy if room(roomy) <= allocator.shared_limit else plain


def _exchanged(promoter: Promoter, items: Items) -> list[Array]:
    """The arrays in global memory through which threads of a block may depend on one another.

    Any thread may copy an element of a staged array, whichever thread the dependences name.
    """
    mapping, state, host = promoter.mapping, promoter.state, promoter.mapping.region.host
    left = dict.fromkeys(a.array for work, _ in works(items) for a in accesses_of(work.bodies[0]))
    used = [name for name in left if name in state.arrays]
    found = [
        e
        for storage in dict.fromkeys(state.arrays[n].storage for n in used)
        for e in edges(state, mapping.places, storage)
    ]
    storages = {edge.dependence.storage for edge in found if mapping.crossing([edge], host, mapping.thread_variables)}
    storages |= {state.arrays[name].storage for name in promoter.staged} & mapping.written
    folded = [] if mapping.block_variables else [name for name in used if state.arrays[name].role == "temporary"]
    return [state.arrays[name] for name in used if name in folded or state.arrays[name].storage in storages]


def _beyond_grid(state: State, kernel: LoweredKernel) -> frozenset[str]:
    ranges = Ranges.of_sizes(kernel_context(state, replace(kernel, axes=())))
    limits = state.device.grid_limits
    return frozenset(a.name for a in kernel.axes if a.is_block and ranges.interval(a.extent)[1] > limits[a.dimension])


def _unrolled(items: Items, registers: set[str]) -> Items:
    """Registers cannot be indexed at run time, so the loops that index them unroll."""
    subscripts = (s for element in _elements(items) if element.array in registers for s in element.subscripts)
    indexing = {variable for s in subscripts if isinstance(s, Index) for variable in s.variables}

    def change(item: Item) -> Item:
        if not isinstance(item, SerialLoop):
            return item
        return replace(item, body=tuple(map(change, item.body)), unroll=item.unroll or item.variable in indexing)

    return tuple(map(change, items)) if indexing else items
