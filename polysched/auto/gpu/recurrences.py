"""The strategy for a long recurrence with too few others beside it: a thread for each chunk of it.

    for row                             for row*t.tile                  # blocks, with the tile's operands on chip
      for t                     ->        for t.chunk                   # threads
        s = r*s + x[row, t]                 for t.term: ...

`split_recurrence` makes the phases, and each becomes a kernel. A chunk has an odd length, so that the threads of a warp
meet no bank of shared memory twice.
"""

from collections.abc import Sequence
from itertools import takewhile
from math import prod

import islpy as isl

from polysched.analysis.accumulation import accumulators
from polysched.analysis.dependences import is_parallel
from polysched.analysis.folds import Update, update_of
from polysched.analysis.liveness import users, written_under
from polysched.analysis.recurrences.summaries import Prediction, prediction_of
from polysched.analysis.recurrences.transition import TIME, Recurrence, Variable, recurrence_in
from polysched.analysis.segments import needs_exit
from polysched.analysis.spans import outer_names
from polysched.auto.gpu.serial_loops import expose_scan
from polysched.auto.nests import accesses_under, arrays_under, merged, name_of
from polysched.auto.plan import Candidate, Candidates, Declined, Plan
from polysched.cost.loop_orders import is_serial
from polysched.cost.recurrences import Cut, Recurrences, cut_for, repays_chunks, repays_compiling
from polysched.errors import IllegalSchedule
from polysched.model.dtypes import is_inexact
from polysched.model.expressions import Element, Expression, choice_by_index, depending_on, postorder, with_parts
from polysched.model.index import ONE, index
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, parts_of, statement_names
from polysched.passes.declaration import Made
from polysched.passes.rewrites.carry import previous_value
from polysched.passes.rewrites.trim import unread_instances


def split_long_recurrence(plan: Plan, loop: Loop) -> Candidates:
    if loop.contents.bindings != {None} or not _may_hand_on(plan.state, loop):
        return
    if not _is_worth_cutting(plan, loop) or is_parallel(plan.state, loop):
        return
    sunk = plan.fork()
    _sink(sunk, loop.name)
    if not _is_worth_cutting(sunk, loop := sunk.state.loop(loop.name)):
        return
    try:
        recurrence = recurrence_in(sunk.state, loop)
    except IllegalSchedule:
        return
    feeds_back = any(variable in recurrence.sources(variable) for variable in recurrence.variables)
    if feeds_back and not _is_for_rows(sunk, loop, recurrence):
        yield Candidate(f"The recurrence in loop {loop.name} stays serial", _split, sunk, loop.name)


def _is_worth_cutting(plan: Plan, loop: Loop) -> bool:
    length, around = plan.iterations([loop.name]), plan.state.places_under(loop)[0].loops_above(loop)
    if any(outer.binding for outer in around) or not repays_chunks(plan.state.device, length, 1, 1):
        return False
    count = prod(map(plan.length, _batch(plan.state, loop)))
    repeats = prod(map(plan.length, around)) // count
    return repays_chunks(plan.state.device, length, count, repeats) and not needs_exit(plan.state, loop)


def _may_hand_on(state: State, loop: Loop) -> bool:
    """Whether the loop reads what it writes, other than to fold terms into it. This spares isl most loops."""
    bodies = [state.statements[name].body for name in statement_names(loop)]
    accesses = accesses_under(state, loop)
    both = {access.array for access in accesses if access.writes} & {a.array for a in accesses if not a.writes}
    return bool(both) and not (len(bodies) == 1 and update_of(bodies[0]) and accumulators(state, loop))


def _batch(state: State, loop: Loop) -> list[Loop]:
    """The parallel loops directly around it."""
    around = state.places_under(loop)[0].loops_above(loop)
    return [*takewhile(lambda outer: is_parallel(state, outer), reversed(around))][::-1]


def _sink(plan: Plan, name: str) -> None:
    """Bring out the inner loops along which the recurrences are independent, as those of `h = a[t]*h + b[t]` are."""
    while all(isinstance(part, Loop) for part in parts_of(plan.state.loop(name).child)):
        trial, inner = plan.fork(), [name_of(part) for part in parts_of(plan.state.loop(name).child)]
        try:
            if len(inner) > 1:
                trial.take("fuse", *inner, why=f"These go over the same elements, in each iteration of {name}.")
            trial.take("reorder", inner[0], name, why=f"Each iteration of {inner[0]} has a recurrence of its own.")
        except IllegalSchedule:
            return
        if not is_parallel(trial.state, trial.state.loop(inner[0])):
            return
        plan.follow(trial)


def _is_for_rows(plan: Plan, loop: Loop, recurrence: Recurrence) -> bool:
    """Whether it has only reductions and scans, which the strategy for rows shares out.

    Running sums and products of floats are left to that one in any case, since it keeps a sum from falling.
    """
    updates = [_as_update(recurrence, variable) for variable in recurrence.variables]
    if not all(updates):
        return False
    if any(update and update.operator.rounds for update in updates):
        return True
    is_carried = isinstance(loop.child, Leaf) and any(expose_scan(plan, loop.child.statement))
    return is_carried or not is_serial(plan.state, [loop], accumulators(plan.state, loop))


def _as_update(recurrence: Recurrence, variable: Variable) -> Update | None:
    """The fold that a variable makes, apart from the iterations in which an index starts it anew."""
    target, changing = Element(variable.value.dtype, "@", ()), depending_on(variable.value, variable.next)
    parts: dict[Expression, Expression] = {variable.value: target}
    for node in postorder([variable.next]):
        if node in changing and (choice := choice_by_index(node)):
            parts[node] = with_parts(choice.then if choice.then in changing else choice.otherwise, parts)
    update = update_of(Assign(target, with_parts(variable.next, parts)))
    values = {one.value for one in recurrence.variables}
    return update if update and values.isdisjoint(postorder([update.term])) else None


def _split(plan: Plan, sunk: Plan, name: str) -> None:
    plan.follow(sunk)
    state, loop = plan.state, plan.state.loop(name)
    recurrence, batch = recurrence_in(state, loop), _batch(state, loop)
    try:
        prediction = prediction_of(recurrence)
    except IllegalSchedule as error:
        raise Declined(f"a scan {error.reason}") from error
    if not state.reassociate and any(is_inexact(one.value.dtype) for one in recurrence.variables):
        raise Declined("in chunks it would round differently, and `reassociate` is off")

    if not repays_compiling(state.device, prod(map(plan.length, batch)), len(state.statements)):
        raise Declined("many of them run side by side, and more chunks would take this program too long to compile")

    _trim_fills(plan, recurrence)
    cut = cut_for(state.device, _work(plan, recurrence, prediction, batch))
    why = f"it passes between the phases of loop {name}, whose blocks cannot wait for one another"
    _Mapper(plan, cut, len(batch)).map(name, recurrence)
    for array in {*plan.state.arrays.keys() - state.arrays.keys(), *(x.initial.array for x in recurrence.variables)}:
        plan.boundaries[array] = why


def _trim_fills(plan: Plan, recurrence: Recurrence) -> None:
    """An array from `np.zeros` that the loop then fills would cost a third as much again."""
    for array in dict.fromkeys(store.target.array for store in recurrence.stores):
        first, _ = plan.state.writes[array][0]
        nest = plan.state.places_of(first.name)[0].loops[:1]
        if nest and statement_names(nest[0]) == [first.name] and is_parallel(plan.state, nest[0]):
            unread = plan.state.sizes.given(unread_instances(plan.state, first.name)[0])
            if not unread.is_empty() and not any(piece.dim(isl.dim_type.div) for piece in unread.get_basic_sets()):
                why = f"The recurrence overwrites elements of {array} that nothing has read."
                plan.attempt(f"{array} is written twice", "trim", first.name, why=why)


def _moving(recurrence: Recurrence) -> list[Element]:
    """The elements that are others in each iteration, the written ones first."""
    elements = [*(x.target for x in recurrence.stores), *(x for x in recurrence.nodes if isinstance(x, Element))]
    return [x for x in elements if not x.children and any(TIME in at.variables for at in x.indices)]


def _misalignment(recurrence: Recurrence) -> int:
    """What to add to the loop's value, so that it counts the elements of its first array from a tile's edge."""
    for element in _moving(recurrence)[:1]:
        if (offset := element.indices[-1] - index(TIME)).is_constant:
            return offset.constant if recurrence.times.step > 0 else -offset.constant - 1
    return 0


def _work(plan: Plan, recurrence: Recurrence, prediction: Prediction, batch: Sequence[Loop]) -> Recurrences:
    moving = _moving(recurrence)
    # Reads of neighbouring iterations share a copy.
    streams = {(x.array, *(at - at.constant if TIME in at.variables else at for at in x.indices)): x for x in moving}
    term_bytes = sum(x.dtype.itemsize for x in (*streams.values(), *recurrence.overwritten))
    chunk_bytes = sum((len(x.identity) + len(x.variables)) * x.dtype.itemsize for x in prediction.layers)

    addresses = [plan.state.arrays[x.array].address(x.indices) for x in moving]
    runs_across = any(at.slope(counter) in (ONE, -ONE) for counter in outer_names(batch[-1:]) for at in addresses)
    columns = plan.length(batch[-1]) if runs_across else 1
    rows, itemsize = prod(map(plan.length, batch)) // columns, max((x.dtype.itemsize for x in moving), default=1)
    length = recurrence.times.length
    return Recurrences(rows, columns, plan.estimate(length), length.is_constant, itemsize, term_bytes, chunk_bytes)


class _Mapper:
    """Cuts a recurrence inside `depth` parallel loops, and maps the loops that are `made` of it."""

    def __init__(self, plan: Plan, cut: Cut, depth: int) -> None:
        self.plan, self.cut, self.depth = plan, cut, depth
        self.made: Made = {}
        self.old_arrays: set[str] = set()

    def map(self, name: str, recurrence: Recurrence) -> None:
        if self.cut.in_turn:
            self._map_tiles_in_turn(name, recurrence)
            return
        phases = self._split(name)
        self._separate(phases, self.depth)
        for phase in phases:
            blocks, across = self._around(phase, self.depth), None
            if phase in self.made["tile"] and self.cut.columns > 1:
                blocks[-1], across = self._split_columns(blocks[-1], phase)
            axes = self._threads(phase, across)
            block = merged(self.plan, [*blocks, phase], "One axis of blocks covers these.")
            why = "Chunks go to threads, and tiles of them to blocks."
            self.plan.take("bind", {block: "block.x", **axes}, why=why)
            if phase in self.made["tile"]:
                self._stage_tile(block)
            else:
                self._stage_summaries(block)

    def _map_tiles_in_turn(self, name: str, recurrence: Recurrence) -> None:
        """One kernel, in which a block carries its values from each tile to the next."""
        plan, cut = self.plan, self.cut
        if any(not one.is_stored for one in recurrence.variables) and _may_carry(plan.state, name):
            why = "The last value of a tile then passes to the next one on chip."
            plan.attempt(f"Each tile of loop {name} loads the last value of the one before", "carry", name, why=why)
            recurrence = recurrence_in(plan.state, plan.state.loop(name))
        self._separate([name], self.depth)
        blocks, across = self._around(name, self.depth), None
        if offset := _misalignment(recurrence):
            plan.take("shift", name, offset, why="The tiles of its arrays are then aligned.")
        made = plan.take("tile", {name: cut.size * cut.chunks}, why="A block holds so many iterations at a time.")
        (turn,), (name,) = made["tile"], made["point"]
        if cut.columns > 1:
            blocks[-1], across = self._split_columns(blocks[-1], turn)
        elif not blocks:
            made = plan.take("split", turn, plan.iterations([turn]), why="One block takes all the tiles.")
            blocks, (turn,) = list(made["outer"]), made["inner"]
        tile, once = self._split(name)
        axes = {once: "thread.x"}
        if across:
            self._separate([tile, once], 1)
            axes = {self._around(once, 1)[0]: "thread.x"}
            plan.take("reorder", tile, across, why="The threads of neighbouring columns share a tile.")
        axes |= self._threads(tile, across)
        block = merged(plan, blocks, "One axis of blocks covers these.")
        axes[block] = "block.x"
        plan.take("bind", axes, why="Chunks go to threads. A block keeps its recurrences, and so reads its input once.")
        self._stage_tile(tile)
        state, (top, last) = plan.state, map(plan.state.loop, (tile, once))
        passed = (arrays_under(state, top) & arrays_under(state, last)) - self.old_arrays
        plan.stage(sorted(passed), "shared", turn, "These only pass from a tile's chunks to its check.")
        homes = dict.fromkeys(one.home.array for one in recurrence.variables if one.is_stored)
        plan.stage(list(homes), "shared", block, "These pass from each tile to the next.")

    def _split(self, name: str) -> list[str]:
        """Returns the phases, in their order."""
        self.old_arrays = set(self.plan.state.arrays)
        why = "A chunk's effect is summed up in a few numbers, and a scan of those tells each chunk where it starts."
        self.made = self.plan.take("split_recurrence", name, self.cut.size, self.cut.chunks, self.cut.tiles, why=why)
        return [loop for loop in self.plan.state.loops if loop in (*self.made["tile"], *self.made["once"])]

    def _around(self, name: str, depth: int) -> list[str]:
        """The innermost loops around one."""
        loop = self.plan.state.loop(name)
        names = [outer.name for outer in self.plan.state.places_under(loop)[0].loops_above(loop)]
        return names[len(names) - depth :]

    def _separate(self, parts: Sequence[str], depth: int) -> None:
        """Give each of some neighbouring loops its own copy of those around, from the inside out."""
        state = self.plan.state
        names, last = statement_names(state.tree), statement_names(state.loop(parts[-1]))[-1]
        starts = [*(statement_names(state.loop(part))[0] for part in parts), *names[names.index(last) + 1 :][:1]]
        for level in range(1, depth + 1):
            outer = self.plan.state.loop(self._around(parts[0], level)[0])
            if cuts := [name for name in starts if name in statement_names(outer)[1:]]:
                self.plan.take("distribute", outer.name, before=cuts, why="Each phase gets threads of its own.")

    def _split_columns(self, columns: str, inside: str) -> tuple[str, str]:
        made = self.plan.take("split", columns, self.cut.columns, why="A block takes neighbours in memory.")
        (outer,), (inner,) = made["outer"], made["inner"]
        self.plan.take("reorder", inside, inner, why="They go through their iterations together.")
        return outer, inner

    def _threads(self, phase: str, across: str | None) -> dict[str, str]:
        """The axis of threads for each loop of a phase that they share out. Neighbouring ones run `across`."""
        plan = self.plan
        chunks, groups, checks = (self._inside(phase, role) for role in ("chunk", "group", "check"))
        for name in (name for name in (*chunks[-1:], *checks) if accumulators(plan.state, plan.state.loop(name))):
            plan.take("reduce", name, why="It only matters whether any check has failed.")
        for name in (*groups, *checks):
            chunks += plan.take("split", name, self.cut.threads, why="A block's threads share these out.")["inner"]
        if across is None:
            return dict.fromkeys(chunks, "thread.x")
        return {across: "thread.x", **dict.fromkeys(chunks, "thread.y")}

    def _stage_tile(self, at: str) -> None:
        """The operands go on chip, and so does what passes from one loop over chunks to another."""
        state, top = self.plan.state, self.plan.state.loop(at)
        chunks, terms = ([state.loop(name) for name in self._inside(at, role)] for role in ("chunk", "term"))
        accesses = [access for loop in terms for access in accesses_under(state, loop)]
        operands = {x.array for x in accesses} - {x.array for x in accesses if x.element and x.element.children}
        shared, ahead = [], []
        for name in dict.fromkeys(access.array for loop in chunks for access in accesses_under(state, loop)):
            if name not in self.old_arrays and _is_within(state, name, top):
                shared += [name] * (not any(_is_within(state, name, loop) for loop in chunks))
            elif name in operands:
                shared += [name] * (name in self.old_arrays or not self.cut.in_turn)
            elif name not in self.old_arrays and name not in written_under(state, [top]):
                ahead.append(name)
        why = "One coalesced copy serves all the chunks of a tile, and their summaries stay on chip."
        self.plan.stage(shared, "shared", at, why)
        self.plan.stage(ahead, "register", at, "These load while the tile does.")

    def _stage_summaries(self, phase: str) -> None:
        """The serial loops over the summaries of tiles and of groups load many at a time."""
        why = "Its loads are then in flight together."
        for role, size, scope in ("member", self.cut.in_flight, "register"), ("fold", self.cut.threads, "shared"):
            for name in self._inside(phase, role):
                loop = self.plan.state.loop(name)
                read = arrays_under(self.plan.state, loop) - written_under(self.plan.state, [loop])
                (outer,) = self.plan.take("split", name, size, why=why)["outer"]
                self.plan.stage(sorted(read), scope, outer, why)

    def _inside(self, name: str, role: str) -> list[str]:
        return [made for made in self.made[role] if made in self.plan.state.loop(name).contents.loops]


def _may_carry(state: State, name: str) -> bool:
    loop = state.loop(name)
    return isinstance(loop.child, Leaf) and previous_value(state, loop) is not None


def _is_within(state: State, array: str, loop: Loop) -> bool:
    return all(place.is_under(loop) for place in users(state, array))
