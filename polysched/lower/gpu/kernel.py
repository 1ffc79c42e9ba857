"""Lower one kernel."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import takewhile

from polysched.analysis.accumulation import accumulation, unmarked
from polysched.analysis.dependences import edges
from polysched.analysis.exits import is_endless
from polysched.analysis.liveness import users
from polysched.analysis.spans import keeping
from polysched.errors import IllegalSchedule
from polysched.lower.gpu.barriers import with_barriers
from polysched.lower.gpu.exits import kernel_exits, leaving_together, shared_flags, with_exits
from polysched.lower.gpu.isolation import Isolation
from polysched.lower.gpu.items import accesses, with_loops
from polysched.lower.gpu.kernel_regions import MOST_SERIAL_STATEMENTS, KernelRegion, regions
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.memory.padding import without_guards
from polysched.lower.gpu.memory.pipelines import pipelined, resident_blocks
from polysched.lower.gpu.memory.promote import Promoter
from polysched.lower.gpu.memory.rings import with_rings
from polysched.lower.gpu.thread_mapping import ThreadMapping, is_spread
from polysched.lower.lowered import Item, Items, LoweredKernel, Work, kernel_context, serial_nest, works
from polysched.model.arrays import Array
from polysched.model.expressions import Element
from polysched.model.marks import Atomic, Bins, Pack, Pipeline, Reduce, Stage, Tensorize
from polysched.model.ranges import Ranges
from polysched.model.state import State, memoized
from polysched.model.statements import Assign, substituted
from polysched.model.tree import THREADS, Leaf, Loop, Mark, Node, Place, children, labels_under, marks_under
from polysched.polyhedra.sets import union
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.lower.gpu.atomics import atomic_body, binned
    from polysched.lower.gpu.coordinates import name_coordinates
    from polysched.lower.gpu.interior import has_costly_edges, interior
    from polysched.lower.gpu.memory.banks import padded_shared
    from polysched.lower.gpu.memory.panels import packed
    from polysched.lower.gpu.reductions.combine import combined
    from polysched.lower.gpu.reductions.scan import scanned
    from polysched.lower.gpu.reductions.thread_group import ThreadGroup
    from polysched.lower.gpu.tensor.expansion import TensorExpansion

_EXPANDED = Stage, Reduce, Pack, Pipeline, Tensorize, Bins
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
            inside = (loop for node in region.nodes for loop in node.contents.loops.values())
            has_threads = any(not node.contents.bindings.isdisjoint(THREADS) for node in region.nodes)
            if (has_threads or labels_under(region.nodes, Stage)) and any(is_endless(state, loop) for loop in inside):
                lower_kernel(state, region)


def check_registers(before: State, after: State) -> None:
    """Raise `DeviceLimit` if a kernel that `before` lacks has a copy which, as it is bound now, fits no thread."""
    for region in regions(after.tree):
        if not before.tree.contents.nodes.issuperset(region.nodes) and (allocator := _checked_allocator(after, region)):
            allocator.registers()


@memoized
def _checked_allocator(state: State, region: KernelRegion) -> Allocator | None:
    """The buffers that a kernel's marks ask for, if it has such marks. Raises unless it can be lowered."""
    has_marks = any(labels_under(region.nodes, kind) for kind in _EXPANDED)
    if not has_marks and not any(map(is_spread, region.nodes)):
        return None
    mapping = ThreadMapping(state, region)
    mapping.check()
    if not has_marks:
        return None
    resident_blocks(mapping)
    promoter = Promoter(mapping)
    _items(region.nodes, promoter, _tensor_cores(promoter))
    promoter.allocator.shared()
    return promoter.allocator


def lower_kernel(state: State, region: KernelRegion) -> LoweredKernel | None:
    """Bind, promote, place barriers, isolate full tiles. None if the kernel has nothing to do."""
    mapping = ThreadMapping(state, region)
    mapping.check()
    promoter = Promoter(mapping)
    allocator, tensors = promoter.allocator, _tensor_cores(promoter)
    if not (items := _items(region.nodes, promoter, tensors)):
        return None

    exits = kernel_exits(mapping)
    items, flags = with_exits(items, exits, promoter), shared_flags(state, exits)
    for array in _contractible(items, mapping):
        items = items if array.name in flags else promoter.contract(items, array)
    items = tensors.promoted(items) if tensors else items
    items = without_guards(_loads_first(items, allocator.buffers), mapping, allocator)
    if allocator.windows:
        name_coordinates(items, mapping)
        items = with_rings(items, promoter.early, mapping, allocator)
    shared = padded_shared(items, mapping, allocator) if allocator.shared() else []
    registers = allocator.registers()

    where = union(keeping(work.where, [*state.sizes.names, *mapping.host]) for work, _ in works(items))
    kernel = LoweredKernel(items, where.remove_divs().coalesce(), mapping.host, mapping.axes, (*shared, *registers))
    starts = tuple((name, start) for start, name in mapping.starts.items())
    strided, resident = _beyond_grid(state, kernel), resident_blocks(mapping)
    kernel = replace(kernel, strided=strided, starts=starts, resident=resident, dynamic=tuple(allocator.dynamic))
    kernel = tensors.persistent(kernel) if tensors else kernel
    if mapping.thread_variables:
        unmanaged = [buffer for buffer in shared if buffer.name not in allocator.self_managed]
        items = with_barriers(items, mapping, [*unmanaged, *_exchanged(promoter, items, flags)], bool(kernel.strided))
        items = leaving_together(items, exits, promoter)

    held = {buffer.name for buffer in registers}
    isolation = Isolation(kernel_context(state, kernel), held, {*mapping.thread_variables, *state.sizes.names})
    items = _unrolled(items, held)
    if (allocator.windows or has_costly_edges(items)) and (found := interior(state, kernel, items)):
        kernel = replace(kernel, interior=(found[0], isolation.isolated(found[1])))
    kernel = replace(kernel, body=isolation.isolated(items), streams=bool(allocator.windows))
    return tensors.finished(kernel) if tensors else kernel


def left_in_memory(state: State, region: KernelRegion) -> set[str]:
    """The arrays that a kernel touches in global memory, once its threads hold what they can keep to themselves."""
    promoter = Promoter(ThreadMapping(state, region))
    items = _items(region.nodes, promoter, _tensor_cores(promoter))
    for array in _contractible(items, promoter.mapping):
        items = promoter.contract(items, array)
    return {access.array for access in accesses(*items)} & state.arrays.keys()


def _contractible(items: Items, mapping: ThreadMapping) -> list[Array]:
    """The temporaries that the kernel writes, or none if the program is too large to search for them."""
    arrays, count = mapping.state.arrays, len(list(works(items)))
    written = dict.fromkeys(access.array for access in accesses(*items) if access.writes)
    atomic = {label.array for place in mapping.places for label in place.labels(Atomic)}
    temporaries = [arrays[name] for name in written if name in arrays and arrays[name].role == "temporary"]
    temporaries = [array for array in temporaries if array.name not in atomic]
    is_leftover = not mapping.axes and len(arrays) > MOST_ARRAYS and count <= 2 * MOST_SERIAL_STATEMENTS
    return [] if is_leftover or len(temporaries) * count > MOST_SEARCHED else temporaries


def _tensor_cores(promoter: Promoter) -> "TensorExpansion | None":
    has_marks = labels_under(promoter.mapping.region.nodes, Tensorize)
    return TensorExpansion(promoter.mapping, promoter.allocator) if has_marks else None


def _items(nodes: Iterable[Node], promoter: Promoter, tensors: "TensorExpansion | None") -> Items:
    """Bound loops vanish here: their variables are the thread's own."""
    mapping, state = promoter.mapping, promoter.state
    items: list[Item] = []
    for node in nodes:
        marks, below = unmarked(node)
        earlier = set(promoter.allocator.buffers)
        body = _items([below] if marks else children(node), promoter, tensors)
        if isinstance(node, Leaf) and not state.sizes.given(node.instances).is_empty():
            (place,) = state.places_under(node)
            where, iterators = mapping.in_variables(place)
            action = atomic_body(state, place) if place.labels(Atomic) else state.statements[node.statement].body
            body = (Work((substituted(action, iterators),), where, tuple(mapping.lanes[place])),)
        elif isinstance(node, Loop) and body and any(isinstance(label, Pipeline) for label in marks_under(node)):
            fresh = promoter.allocator.buffers.keys() - earlier
            body = pipelined(body, node, mapping, promoter.allocator, fresh)
        elif isinstance(node, Loop) and body:
            body = serial_nest(mapping.serial_variables([node]), body, node.unroll)
            body = tensors.around(node, body) if tensors else body
        elif isinstance(node, Mark) and isinstance(node.label, Stage) and body:
            body = promoter.stage(body, node, node.label)
        elif isinstance(node, Mark) and isinstance(node.label, Tensorize) and body and tensors:
            body = tensors.at_mark(node, node.label)
        elif isinstance(node, Mark) and isinstance(node.label, Pack) and body:
            body = packed(body, node, mapping, promoter.allocator)
        elif isinstance(node, Mark) and isinstance(node.label, Bins) and body:
            body = binned(body, node, node.label, mapping, promoter.allocator)
        elif marks and body and is_spread(below):
            body = _reduced(body, marks, promoter)
        items += body
    return tuple(items)


def _reduced(items: Items, marks: list[Mark], promoter: Promoter) -> Items:
    """Reductions that are marked together combine together, behind one barrier."""
    group, plain = ThreadGroup(promoter.mapping, promoter.allocator, marks[0]), []
    inner = {label.array for label in labels_under([marks[-1].child], Stage)}
    inner |= {label.array for label in labels_under([marks[-1].child], Reduce)}
    for array in dict.fromkeys(mark.label.array for mark in marks if isinstance(mark.label, Reduce)):
        if array in inner:
            raise IllegalSchedule(f"cannot stage or reduce {array} inside its own reduction", array=array)
        if accumulation(promoter.state, marks[0], array).readers:
            items = scanned(items, group, array)
        else:
            plain.append(array)
    return combined(items, group, plain)


def _exchanged(promoter: Promoter, items: Items, flags: set[str]) -> list[Array]:
    """The arrays in global memory through which threads of a block may depend on one another.

    Any thread may copy an element of a staged array, or read the loops' `flags`, whichever the dependences name.
    """
    mapping, state, host = promoter.mapping, promoter.state, promoter.mapping.region.host
    names = dict.fromkeys(access.array for access in accesses(*items))
    used = [state.arrays[name] for name in names if name in state.arrays]
    storages = {state.arrays[name].storage for name in promoter.staged | flags} & mapping.written
    for storage in dict.fromkeys(array.storage for array in used):
        if mapping.crossing(edges(state, mapping.places, storage), host, mapping.thread_variables):
            storages.add(storage)
    # `array_contraction.py` may have given a temporary dependences that the state does not show.
    for array in (array for array in used if array.role == "temporary"):
        if not mapping.block_variables or all(place in mapping.values for place in users(state, array.name)):
            storages.add(array.storage)
    return [array for array in used if array.storage in storages]


def _beyond_grid(state: State, kernel: LoweredKernel) -> frozenset[str]:
    ranges = Ranges.of_sizes(kernel_context(state, replace(kernel, axes=())))
    limits = state.device.grid_limits
    return frozenset(a.name for a in kernel.axes if a.is_block and ranges.interval(a.extent)[1] > limits[a.dimension])


def _unrolled(items: Items, registers: set[str]) -> Items:
    """Registers cannot be indexed at run time, so the loops that index them unroll."""
    held = (access.element for access in accesses(*items) if access.element and access.array in registers)
    indexing = {variable for element in held for subscript in element.indices for variable in subscript.variables}
    return with_loops(items, lambda loop: replace(loop, unroll=loop.unroll or loop.variable in indexing))


def _loads_first(items: Items, buffers: Mapping[str, Array]) -> Items:
    """`items` with the opening copies into registers ahead of those into shared memory, which wait for their loads.

    The opening copies read only global memory and write only buffers, and those of one buffer keep their order.
    """

    def filled(item: Item) -> Array | None:
        match [body for work, _ in works([item]) for body in work.bodies]:
            case [Assign(target, Element() as source)] if source.array not in buffers:
                return None if source.children or target.children else buffers.get(target.array)
        return None

    targets = [target for target in takewhile(bool, map(filled, items)) if target]
    order = sorted(range(len(targets)), key=lambda n: targets[n].scope != "register")
    return (*(items[n] for n in order), *items[len(targets) :])
