"""Lower a tree for the host. `lower` lists the lowerings, and each has a file."""

from collections.abc import Collection
from dataclasses import dataclass

from polysched.lower.addresses import Memory
from polysched.lower.cpu.checks import hoist_checks
from polysched.lower.cpu.counts import bound_by_counts, bound_threads
from polysched.lower.cpu.forms import use_vector_forms
from polysched.lower.cpu.groups import split_full_groups
from polysched.lower.cpu.interiors import split_interiors
from polysched.lower.cpu.invariants import hoist_subscripts
from polysched.lower.cpu.local_buffers import contract_temporaries, declare_buffers, split_scopes
from polysched.lower.cpu.loop_nest import LoopNest
from polysched.lower.cpu.nodes import Threads, Vectors, descendants, loops_in
from polysched.lower.cpu.panels import pack_panels
from polysched.lower.cpu.polls import Strips, insert_polls
from polysched.lower.cpu.prefetches import prefetch_panels
from polysched.lower.cpu.register_tiles import keep_tiles_in_registers
from polysched.lower.cpu.safe_checks import drop_safe_checks
from polysched.lower.cpu.scatters import scatter_from_strips
from polysched.lower.cpu.stores import merge_stores
from polysched.lower.cpu.streams import stream_stores
from polysched.lower.cpu.tails import overlap_tails
from polysched.lower.cpu.threads import collapse_threads, thread_loops
from polysched.lower.cpu.transposes import transpose_in_vectors
from polysched.lower.cpu.unrolling import unroll_loops
from polysched.lower.cpu.vectors import needs_fence, vectorize_loops
from polysched.lower.ir import Comment, Node
from polysched.model.marks import EmptyBand, Foreign, Kernel, Reduce
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import BLOCKS, Loop, Mark
from polysched.polyhedra.context import budget


@dataclass(frozen=True)
class HostProgram:
    state: State
    body: tuple[Node, ...]
    memory: Memory

    @property
    def remarks(self) -> tuple[str, ...]:
        """What the lowerings did: the loops in threads and in vectors, and then the comments that they left."""
        loops = [loop.whole if isinstance(loop, Strips) else loop for loop in loops_in(self.body)]
        shared = [name for loop in loops if isinstance(loop, Threads) for name in loop.collapsed or [loop.variable]]
        loops = [loop for loop in loops if loop.variable not in self.memory.variables]
        names = {
            "threads": dict.fromkeys(shared),
            "vectors": dict.fromkeys(x.variable for x in loops if isinstance(x, Vectors) and not needs_fence(x)),
        }
        comments = dict.fromkeys(node.text for node in descendants(self.body) if isinstance(node, Comment))
        return *(f"In {kind}: {', '.join(found)}." for kind, found in names.items() if found), *comments


def lower(state: State, split: Collection[tuple[str, str]] = ()) -> HostProgram:
    """For a state that `is_native`. It starts again if isl has `split` a loop that was to be the scope of a buffer."""
    work, ranges = f"lowering {state.signature.name} for the host", state.sizes.ranges
    with budget(work):
        nest = LoopNest.of(state, split)
        nest = contract_temporaries(nest)
        nest = pack_panels(nest)

    memory = Memory(state.arrays, [buffer.array for buffer in nest.buffers.values()])
    nodes = nest.as_ir(memory, work)
    if found := split_scopes(nodes, nest.buffers):
        return lower(state, {*split, *found})

    nodes = unroll_loops(nodes, nest)
    nodes = declare_buffers(nodes, nest.buffers)
    nodes = thread_loops(nodes, nest)
    nodes = prefetch_panels(nodes, nest, memory)
    nodes = keep_tiles_in_registers(nodes, nest, memory)
    nodes = transpose_in_vectors(nodes, nest)
    nodes = split_full_groups(nodes, memory, ranges)
    nodes = drop_safe_checks(nodes, ranges)
    nodes = hoist_checks(nodes, memory, ranges)
    nodes = split_interiors(nodes, state.sizes)
    nodes = bound_by_counts(nodes, memory, ranges)
    nodes = vectorize_loops(nodes, nest, memory)
    nodes = scatter_from_strips(nodes, memory, ranges)
    nodes = merge_stores(nodes, memory, ranges)
    nodes = hoist_subscripts(nodes, memory)
    nodes = overlap_tails(nodes, memory)
    nodes = use_vector_forms(nodes)
    nodes = bound_threads(nodes, nest, memory)
    nodes = collapse_threads(nodes, nest, memory)
    nodes = insert_polls(nodes, ranges)
    nodes = stream_stores(nodes, memory, ranges)
    return HostProgram(state, nodes, memory)


def is_native(state: State) -> bool:
    """Whether the tree asks for nothing that only a GPU has: threads of a block, lanes, or memory on chip."""
    for node in state.tree.contents.nodes:
        if isinstance(node, Mark):
            is_serial_fold = isinstance(node.label, Reduce) and node.contents.bindings <= {None}
            if not is_serial_fold and not isinstance(node.label, Kernel | EmptyBand | Foreign):
                return False
        elif isinstance(node, Loop) and (node.vector or node.binding not in (None, *BLOCKS)):
            return False
    in_memory = all(array.scope == "global" for array in state.arrays.values())
    return in_memory and all(isinstance(statement.body, Assign) for statement in state.statements.values())
