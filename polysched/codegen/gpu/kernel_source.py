"""One kernel: its IR, its text, and the record of how to launch it."""

from collections.abc import Sequence, Set
from dataclasses import replace

import islpy as isl

from polysched.codegen.c.float_operations import Dialect
from polysched.codegen.c.long_lines import wrapped
from polysched.codegen.c.printer import Printer
from polysched.codegen.executable import Argument, KernelCode, KernelFunction
from polysched.codegen.gpu.alternating import with_pointers
from polysched.codegen.gpu.edge_masks import with_edge_masks
from polysched.codegen.gpu.thread_code import ThreadCode
from polysched.codegen.interface import arguments_of, declaration_of
from polysched.errors import DeviceLimit
from polysched.lower.addresses import Memory
from polysched.lower.gpu.items import accesses
from polysched.lower.ir import Comment, Declare, For, GridLoop, If, Let, Node, Run
from polysched.lower.lowered import HardwareAxis, Items, LoweredKernel, Team, kernel_context, with_works, works
from polysched.lower.walk import branch
from polysched.model.affine import to_sizes
from polysched.model.arrays import Array, room
from polysched.model.index import TRUE, Index, delinearize, index, minimum, product
from polysched.model.ranges import Ranges
from polysched.model.state import State
from polysched.model.statements import Barrier

# CUDA passes this many bytes of parameters on every architecture. Only a tensor map takes more than 8.
PARAMETER_BYTES = 4096
# The assembler spills a little to fit one more block, unless it is told that one is enough. Past this, it is told.
MANY_REGISTER_BYTES = 192
# `ps::dynamic_shared` may skip this much to reach the start of a swizzle's pattern.
SWIZZLE_BYTES = 1024


def generate_kernel(
    state: State, kernel: LoweredKernel, name: str, faults: dict[str, int]
) -> tuple[KernelFunction, str]:
    """`faults` numbers the messages that the kernel may report."""
    memory = Memory(state.arrays, kernel.buffers)
    chosen, pointers = with_pointers(kernel, memory, [*state.sizes.names, *kernel.host_variables])
    body, ranges = _body(state, chosen, memory)
    printer = Printer(memory, state.sizes.names, ranges, faults, Dialect(fastmath=state.fastmath))
    touched = {access.array for access in accesses(kernel)}
    printer.name_arrays(array for array in state.arrays if array in touched)
    declarations = _declarations(kernel)
    grid, block = (_shape(kernel, state, ranges, blocks) for blocks in (True, False))
    printed = with_edge_masks(body, _serial_variables(kernel), memory) if kernel.streams else body
    lines = [*_assumptions(block), *printer.lines([*declarations, *pointers, *printed], ranges)]
    lines = [part for line in lines for part in wrapped(f"  {line}")]

    arguments = arguments_of(state, printer, kernel.host_variables)
    if (need := 8 * len(arguments) + 128 * len(printer.names.maps)) > PARAMETER_BYTES:
        raise DeviceLimit(f"kernel {name}", "bytes of parameters", need, PARAMETER_BYTES)
    head = f'extern "C" __global__ void __launch_bounds__({_launch_bounds(state, kernel, block, ranges)})'
    text = "\n".join([head, _opening(state, kernel, name, arguments), *lines, "}\n"])

    dynamic = next((one.dynamic[1] + SWIZZLE_BYTES for one in declarations if one.dynamic), 0)
    shared = room(buffer for buffer in kernel.buffers if buffer.scope != "register") + SWIZZLE_BYTES * bool(dynamic)
    code = KernelCode((*declarations, *body), memory.arrays, kernel.resident, tuple(pointers))
    return KernelFunction(name, tuple(arguments), grid, block, shared, dynamic, tuple(printer.names.maps), code), text


def _declarations(kernel: LoweredKernel) -> list[Declare]:
    dynamic = [buffer for buffer in kernel.buffers if buffer.name in kernel.dynamic]
    places = {buffer.name: (room(dynamic[:n]), room(dynamic)) for n, buffer in enumerate(dynamic)}
    local = _registers_of_a_tile(kernel)
    return [Declare(buffer, places.get(buffer.name)) for buffer in kernel.buffers if buffer not in local]


def _registers_of_a_tile(kernel: LoweredKernel) -> list[Array]:
    """After an opening these are declared for each tile, so that the compiler keeps none alive for the next."""
    lasting = {access.array for access in accesses(*kernel.opening)}
    used = {access.array for access in accesses(kernel)} - lasting
    return [x for x in kernel.buffers if kernel.opening and x.scope == "register" and x.name in used]


def _body(state: State, kernel: LoweredKernel, memory: Memory) -> tuple[Sequence[Node], Ranges]:
    """The kernel's IR, and what is known of the sizes and the hardware indices in it."""
    context = kernel_context(state, kernel)
    ranges = state.sizes.ranges.meeting(Ranges.of_sizes(context))
    code = ThreadCode(memory, [variable for axis in kernel.axes if not axis.is_block for variable in axis.variables])
    if kernel.opening:
        return _opened(state, kernel, code, context, ranges)
    return _in_axes(kernel.axes, kernel, _tile(kernel, code, context, ranges), ranges, state)


def _opened(
    state: State, kernel: LoweredKernel, code: ThreadCode, context: isl.Set, ranges: Ranges
) -> tuple[Sequence[Node], Ranges]:
    """`_body` for a kernel with an opening, after which each team goes through the block's tiles by itself."""
    blocks, threads = ([axis for axis in kernel.axes if axis.is_block == wanted] for wanted in (True, False))

    def tiles(part: LoweredKernel, holds: Index) -> Sequence[Node]:
        tile = _tile(part, code, context.intersect(to_sizes(holds)), ranges.assuming(holds))
        return _in_axes(blocks, kernel, [*map(Declare, _registers_of_a_tile(part)), *tile], ranges, state)[0]

    if kernel.teams:
        sides = []
        for team, part in zip(kernel.teams, _by_teams(kernel, kernel.teams[0]), strict=True):
            own = branch(TRUE if team.threads == team.warps else team.threads, tiles(part, team.threads))
            sides.append([*([Run(team.opening)] if team.opening else []), *own])
        body: Sequence[Node] = branch(kernel.teams[0].warps, *sides)
    else:
        body = tiles(kernel, TRUE)
    body = [*code.of(kernel.opening, context, ranges, {}), *body]
    return _in_axes(threads, kernel, body, _in_axes(blocks, kernel, (), ranges, state)[1], state)


def _by_teams(kernel: LoweredKernel, first: Team) -> tuple[LoweredKernel, LoweredKernel]:
    """The kernel with the work that only the threads of the `first` team do, and with all other work."""
    threads = to_sizes(first.threads)

    def part(items: Items, is_first: bool) -> Items:
        return with_works(items, {work: () for work, _ in works(items) if work.where.is_subset(threads) != is_first})

    interior = kernel.interior and (kernel.interior[0], part(kernel.interior[1], False))
    own = replace(kernel, body=part(kernel.body, True), interior=None)
    return own, replace(kernel, body=part(kernel.body, False), interior=interior)


def _tile(kernel: LoweredKernel, code: ThreadCode, context: isl.Set, ranges: Ranges) -> Sequence[Node]:
    """What a thread does for one value of the block's indices."""
    body: Sequence[Node] = code.of(kernel.body, context, ranges, {})
    if kernel.interior:
        condition, items = kernel.interior
        inside = code.of(items, context.intersect(to_sizes(condition)), ranges.assuming(condition), {})
        body = branch(ranges.simplify(condition), inside, [Comment("A block at the edge of the grid."), *body])
    serial = _serial_variables(kernel)
    return _with_starts(body, [Let(name, ranges.simplify(start)) for name, start in kernel.starts], serial)


def _in_axes(
    axes: Sequence[HardwareAxis], kernel: LoweredKernel, body: Sequence[Node], ranges: Ranges, state: State
) -> tuple[Sequence[Node], Ranges]:
    for axis in reversed(axes):
        body, ranges = _decoded(axis, axis.name in kernel.strided, body, ranges, state)
    return body, ranges


def _serial_variables(kernel: LoweredKernel) -> set[str]:
    return {loop.variable for _, loops in works(kernel.body) for loop in loops}


def _with_starts(nodes: Sequence[Node], starts: Sequence[Let], unknown: Set[str]) -> tuple[Node, ...]:
    """`nodes` with each of `starts` defined as soon as none of its variables is that of an `unknown` loop."""
    later = [start for start in starts if start.value.variables & unknown]
    found: list[Node] = [start for start in starts if start not in later]
    for node in nodes:
        if later and isinstance(node, For):
            node = replace(node, body=_with_starts(node.body, later, unknown - {node.variable}))
        elif later and isinstance(node, If):
            node = If(node.condition, *(_with_starts(side, later, unknown) for side in (node.then, node.otherwise)))
        found.append(node)
    return tuple(found)


def _launch_bounds(state: State, kernel: LoweredKernel, block: Sequence[int | Index], ranges: Ranges) -> str:
    """They cap the registers of a thread, so that the largest block that a call may ask for can be launched."""
    threads = max(int(min(ranges.interval(product(map(index, block)))[1], state.device.threads_per_block)), 1)
    held = sum(buffer.bytes for buffer in kernel.buffers if buffer.scope == "register")
    resident = kernel.resident or int(held > MANY_REGISTER_BYTES)
    return f"{threads}, {resident}" if resident else str(threads)


def _assumptions(block: Sequence[int | Index]) -> list[str]:
    """The launch bounds give the compiler only a block's size. With its shape, it drops the guards that always hold."""
    if block[1] == block[2] == 1:
        return []
    extents = zip("xyz", block, strict=True)
    return [f"__builtin_assume(threadIdx.{axis} < {n});" for axis, n in extents if isinstance(n, int) and n > 1]


def _opening(state: State, kernel: LoweredKernel, name: str, arguments: Sequence[Argument]) -> str:
    written = {access.array for access in accesses(kernel) if access.writes}
    exchanges = any(isinstance(work.bodies[0], Barrier) for work, _ in works(kernel.body))
    parameters = [declaration_of(argument, state, argument.source in written, exchanges) for argument in arguments]
    one_line = f"{name}({', '.join(parameters)}) {{"
    return one_line if len(one_line) <= 120 else f"{name}(\n    " + ",\n    ".join(parameters) + ") {"


def _decoded(
    axis: HardwareAxis, strided: bool, body: Sequence[Node], ranges: Ranges, state: State
) -> tuple[Sequence[Node], Ranges]:
    """`body` after the definitions of the axis's dimensions, and `ranges` with the hardware's index."""
    letter, extent = axis.name[-1], ranges.simplify(axis.extent)
    if strided and len(axis.dims) == 1:
        return [GridLoop(axis.variables[0], letter, extent, tuple(body))], ranges
    source = f"@{axis.name}" if strided else f"@{'block' if axis.is_block else 'thread'}Idx.{letter}"
    limit = (state.device.grid_limits if axis.is_block else state.device.block_limits)[axis.dimension]
    ranges = ranges.between(source, 0, extent - 1 if strided else minimum(extent, limit) - 1)
    values = delinearize(index(source), (length for _, length in axis.dims[1:]))
    body = [*map(Let, axis.variables, map(ranges.simplify, values)), *body]
    return [GridLoop(source, letter, extent, tuple(body))] if strided else body, ranges


def _shape(kernel: LoweredKernel, state: State, ranges: Ranges, blocks: bool) -> tuple[int | Index, ...]:
    shape: list[int | Index] = [1, 1, 1]
    for axis in kernel.axes:
        if axis.is_block == blocks:
            limit = (axis.name == "block.x" and kernel.blocks) or state.device.grid_limits[axis.dimension]
            extent = ranges.simplify(minimum(axis.extent, limit) if axis.name in kernel.strided else axis.extent)
            shape[axis.dimension] = extent.constant if extent.is_constant else extent
    return tuple(shape)
