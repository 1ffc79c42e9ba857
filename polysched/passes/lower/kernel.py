"""Lower one kernel."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from polysched.errors import DeviceLimit
from polysched.model.arrays import Array, room
from polysched.model.dependences import edges
from polysched.model.expressions import Element
from polysched.model.index import Index
from polysched.model.lowered import Item, Launchable, Repeat, Work, kernel_context, works
from polysched.model.marks import Stage
from polysched.model.ranges import Ranges
from polysched.model.spans import keeping
from polysched.model.state import State
from polysched.model.statements import elements
from polysched.model.tree import Leaf, Loop, Mark, Node, Place, children, walk
from polysched.passes.lower.banks import padded
from polysched.passes.lower.barriers import with_barriers
from polysched.passes.lower.lanes import isolated
from polysched.passes.lower.layout import Layout
from polysched.passes.lower.promote import Items, Promoter
from polysched.passes.lower.regions import Region, regions
from polysched.polyhedra.sets import union


def check_kernels(state: State, places: Iterable[Place]) -> None:
    """Raise what lowering would, for the bindings and stagings of the kernels that hold `places`."""
    changed = {place.leaf for place in places}
    for region in regions(state.tree):
        if all(changed.isdisjoint(node.contents.leaves) for node in region.nodes):
            continue
        nodes = [node for top in region.nodes for node in walk(top)]
        staged = any(isinstance(node, Mark) and isinstance(node.label, Stage) for node in nodes)
        if staged or any(isinstance(node, Loop) and (node.binding or node.vector) for node in nodes):
            layout = Layout(state, region)
            layout.check()
            if staged:
                promoter = Promoter(layout)
                _shared_buffers(_items(region.nodes, promoter), promoter)


def lower_kernel(state: State, region: Region) -> Launchable | None:
    """Bind, promote, place barriers, isolate full tiles. None if the kernel has nothing to do."""
    layout = Layout(state, region)
    layout.check()
    promoter = Promoter(layout)
    items = _items(region.nodes, promoter)
    if not items:
        return None
    for name in dict.fromkeys(element.array for element in _elements(items)):
        if name in state.arrays and state.arrays[name].role == "temporary":
            items = promoter.contract(items, state.arrays[name])
    shared = _shared_buffers(items, promoter)
    registers = _register_buffers(promoter)

    where = union(keeping(work.where, [*state.sizes.names, *layout.host]) for work, _ in works(items))
    kernel = Launchable(items, where.remove_divs().coalesce(), layout.host, layout.axes, (*shared, *registers))
    kernel = replace(
        kernel, strided=_beyond_grid(state, kernel), starts=tuple((name, at) for at, name in layout.starts.items())
    )
    if layout.thread_variables:
        items = with_barriers(items, layout, [*shared, *_exchanged(layout)], repeats=bool(kernel.strided))
    items = _unrolled(items, {buffer.name for buffer in registers})
    return replace(kernel, body=isolated(items, kernel_context(state, kernel)))


def _items(nodes: Iterable[Node], promoter: Promoter) -> Items:
    """Bound loops vanish here: their variables are the thread's own."""
    layout, state = promoter.layout, promoter.state
    items: list[Item] = []
    for node in nodes:
        body = _items(children(node), promoter)
        if isinstance(node, Leaf) and not state.sizes.given(node.instances).is_empty():
            (place,) = state.places_under(node)
            where, iterators = layout.in_variables(place)
            body = (
                Work((state.statements[node.statement].substituted(iterators).body,), where, (*layout.lanes[place],)),
            )
        elif isinstance(node, Loop) and body:
            for variable in reversed(layout.serial.get(node, ())):
                body = (Repeat(variable, body, node.unroll),)
        elif isinstance(node, Mark) and isinstance(node.label, Stage) and body:
            body = promoter.stage(body, node, node.label)
        items += body
    return tuple(items)


def _elements(items: Iterable[Item]) -> list[Element]:
    return elements(body for work, _ in works(items) for body in work.bodies)


def _shared_buffers(items: Items, promoter: Promoter) -> list[Array]:
    """The buffers in shared memory, padded as far as there is room."""
    limit = promoter.state.device.shared_bytes
    plain = [buffer for buffer in promoter.buffers.values() if buffer.scope != "register"]
    if (need := room(plain)) > limit:
        subject = "array " + " with ".join(dict.fromkeys(promoter.staged[buffer.name] for buffer in plain))
        raise DeviceLimit(subject, "bytes of shared memory", need, limit)
    threads = [(name, max(extent.constant, 1)) for axis in promoter.layout.thread_axes for name, extent in axis.digits]
    used = _elements(items) if plain else []
    roomy = [padded(buffer, [e for e in used if e.array == buffer.name], threads) for buffer in plain]
    return roomy if room(roomy) <= limit else plain


def _register_buffers(promoter: Promoter) -> list[Array]:
    limit = promoter.state.device.registers_per_thread
    registers = [buffer for buffer in promoter.buffers.values() if buffer.scope == "register"]
    for buffer in registers:
        if (need := -(-buffer.bytes // 4)) > limit:
            raise DeviceLimit(f"array {promoter.staged[buffer.name]}", "registers in a thread", need, limit)
    return registers


def _exchanged(layout: Layout) -> list[Array]:
    """The arrays in global memory through which threads of a block may depend on one another."""
    state, host = layout.state, layout.region.host
    found = edges(state, layout.places)
    storages = {edge.dependence.storage for edge in found if layout.crossing([edge], host, layout.thread_variables)}
    used = dict.fromkeys(a.array for place in layout.places for a in state.statements[place.leaf.statement].accesses)
    folded = [] if layout.block_variables else [name for name in used if state.arrays[name].role == "temporary"]
    return [state.arrays[name] for name in used if name in folded or state.arrays[name].storage in storages]


def _beyond_grid(state: State, kernel: Launchable) -> frozenset[str]:
    ranges = Ranges.of_sizes(kernel_context(state, replace(kernel, axes=())))
    limits = state.device.grid_limits
    return frozenset(a.name for a in kernel.axes if a.is_block and ranges.interval(a.extent)[1] > limits[a.dimension])


def _unrolled(items: Items, registers: set[str]) -> Items:
    """Registers cannot be indexed at run time, so the loops that index them unroll."""
    subscripts = (s for element in _elements(items) if element.array in registers for s in element.subscripts)
    indexing = {variable for s in subscripts if isinstance(s, Index) for variable in s.variables}

    def change(item: Item) -> Item:
        if not isinstance(item, Repeat):
            return item
        return replace(item, body=tuple(map(change, item.body)), unroll=item.unroll or item.variable in indexing)

    return tuple(map(change, items)) if indexing else items
