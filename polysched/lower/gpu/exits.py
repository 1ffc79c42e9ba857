"""Exits on a GPU: of the loops in a thread, of those that a whole block runs together, and of those on the host."""

from dataclasses import replace

from polysched.analysis.exits import Exit, exit_of
from polysched.analysis.spans import is_longer, keeping, without
from polysched.lower.exits import leave, refuse_if_endless
from polysched.lower.gpu.items import with_loops
from polysched.lower.gpu.memory.promote import Promoter
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Items, LoweredKernel, SerialLoop, Work, works
from polysched.model.arrays import Array
from polysched.model.dtypes import BOOL
from polysched.model.expressions import Apply, Element, constant, loads_of, variables_of
from polysched.model.index import FALSE, TRUE
from polysched.model.marks import Pipeline, Tensorize
from polysched.model.state import State
from polysched.model.statements import Assign, Leave
from polysched.model.tree import THREADS, Loop, labels_under, loops
from polysched.polyhedra.names import fresh


def kernel_exits(mapping: ThreadMapping) -> dict[str, Exit]:
    """Those of the serial loops in a kernel, by their variables."""
    own = (loop for loop in mapping.serial if loop not in mapping.region.host)
    return {mapping.serial[loop][0]: found for loop in own if (found := exit_of(mapping.state, loop))}


def shared_flags(state: State, exits: dict[str, Exit]) -> set[str]:
    """The arrays that all threads have to read to leave a loop, though its statements may read them in only some."""
    found = set()
    for one in exits.values():
        loop = one.loops[-1]
        threads = [inner for inner in loops(loop) if inner.binding in THREADS]
        in_all = not one.has_flag and len(loop.contents.leaves) == 1 and all(is_longer(state, [x], 1) for x in threads)
        if threads and not in_all:
            found |= {load.array for load in loads_of(one.test)}
    return found


def with_exits(items: Items, exits: dict[str, Exit], promoter: Promoter) -> Items:
    """`items`, whose marks have been expanded, with a test at the start of each loop that can have one."""

    def change(loop: SerialLoop) -> SerialLoop:
        found = exits.get(loop.variable)
        return loop if found is None else replace(loop, body=(*_tests(loop, found, promoter), *loop.body))

    return with_loops(items, change) if exits else items


def _tests(lowered: SerialLoop, found: Exit, promoter: Promoter) -> Items:
    mapping, state, loop = promoter.mapping, promoter.state, found.loops[-1]
    places = state.places_under(loop)
    is_staged = any(load.array in promoter.staged & mapping.written for load in loads_of(found.test))
    if is_staged or any(labels_under(mapping.region.nodes, kind) for kind in (Pipeline, Tensorize)):
        refuse_if_endless(state, loop, "its test is staged, or its loads run ahead")
        return ()

    names = {one.name for one in found.loops}
    lanes = tuple(lane for lane in mapping.lanes[places[0]] if lane.loop in names)
    axes = (axis for axis in mapping.axes if loop.contents.loops.keys().isdisjoint(axis.loops))
    outer = [*mapping.serial_variables(found.loops), *(name for axis in axes for name in axis.variables)]
    variables = [*outer, *(lane.variable for lane in lanes)]
    where, test = found.in_variables({x: {name: mapping.values[x][name] for name in variables} for x in places})
    anywhere = without(where, [lane.variable for lane in lanes])
    covered = (keeping(work.where, [*state.sizes.names, *outer]) for work, _ in works(lowered.body))
    if not all(state.sizes.given(part).is_subset(anywhere) for part in covered):
        refuse_if_endless(state, loop, "threads that have no part in it take part in its copies or its reductions")
        return ()

    made = leave(state, found, test, lowered.variable)
    if variables_of(test).isdisjoint(lane.variable for lane in lanes):
        return (Work((made,), anywhere),)
    # The lanes of a thread take each iteration together, so it goes on as long as one of them does.
    any_lane = Element(BOOL, promoter.allocator.dense("going", "any", BOOL, [], "register").name, ())
    return (
        Work((Assign(any_lane, constant(False, BOOL)),), anywhere),
        Work((Assign(any_lane, Apply(BOOL, "logical_or", (any_lane, test))),), where, lanes),
        Work((replace(made, test=any_lane, exact=False),), anywhere),
    )


def leaving_together(items: Items, exits: dict[str, Exit], promoter: Promoter) -> Items:
    """`items`, which have their barriers, with no exit that would keep some threads of a block from reaching one."""
    mapping, buffers = promoter.mapping, promoter.allocator.buffers

    def change(loop: SerialLoop) -> SerialLoop:
        if loop.together is None or (work := loop.exit) is None or not isinstance(made := work.bodies[0], Leave):
            return loop
        is_private = any(load.array in buffers for load in loads_of(made.test))
        new: Items = (Work((replace(made, collective=True),), loop.together),)
        if is_private or not variables_of(made.test).isdisjoint(mapping.thread_variables):
            reason = "threads that wait for one another in it would leave it at different times"
            refuse_if_endless(mapping.state, exits[loop.variable].loops[-1], reason)
            new = ()
        position = loop.body.index(work)
        return replace(loop, body=(*loop.body[:position], *new, *loop.body[position + 1 :]))

    return with_loops(items, change) if exits else items


def host_exit(state: State, loop: Loop, variables: tuple[str, ...], arrays: dict[str, Array]) -> Items:
    """What ends a loop on the host, whose variable is the last of `variables`. The host reads one bool from the device.

    Where that is no flag, a kernel of one thread computes it, in a temporary that is added to `arrays`.
    """
    if (found := exit_of(state, loop)) is None:
        return ()
    values = {place: dict(zip(variables, place.values(found.loops), strict=True)) for place in state.places_under(loop)}
    where, test = found.in_variables(values)
    made = leave(state, found, test, variables[-1])
    made = replace(made, polled=FALSE if made.polled == FALSE else TRUE)
    if found.has_spare:  # Its sweeps read the old cells anyway, so it costs nothing that they keep their tests.
        made = replace(made, exact=False, optional=True)
    if isinstance(test, Element) and test.guard == TRUE:
        return (Work((made,), where),)
    name = fresh("going", arrays)
    arrays[name], flag = Array(name, BOOL, (), (), "temporary"), Element(BOOL, name, ())
    kernel = LoweredKernel((Work((Assign(flag, test),), where),), where, variables, ())
    return kernel, Work((replace(made, test=flag, exact=False),), where)
