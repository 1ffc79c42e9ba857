"""Cut a recurrence with `split_recurrence`, and give its phases their blocks, threads and copies.

for row*t.tile: sum up          # blocks            for row                         # blocks
for row: scan the tiles         # blocks     or       for t.tile                    # in turn
for row*t.tile: run             # blocks                sum up, scan, run and check
for row: check                  # blocks
"""

from collections.abc import Sequence

from polysched.analysis.accumulation import accumulators
from polysched.analysis.exits import exit_of
from polysched.analysis.liveness import users, written_under
from polysched.analysis.recurrences.transition import TIME, Recurrence, recurrence_in
from polysched.analysis.spans import outer_names
from polysched.auto.nests import accesses_under, arrays_under, merged
from polysched.auto.plan import Declined, Plan
from polysched.cost.shapes.recurrences import Cut
from polysched.model.index import index
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, statement_names
from polysched.passes.declaration import Made
from polysched.passes.rewrites.carry import previous_value


class RecurrenceKernels:
    """Cuts a recurrence inside `depth` parallel loops, and maps the loops that are `made` of it."""

    def __init__(self, plan: Plan, cut: Cut, depth: int) -> None:
        self.plan, self.cut, self.depth = plan, cut, depth
        self.made: Made = {}
        self.old_arrays: set[str] = set()
        # Where a tile's columns are short runs of one axis, a copy would hold all that lies between them.
        self.spread: set[str] = set()

    def map(self, name: str, recurrence: Recurrence) -> None:
        batch = self.plan.state.loop(self._around(name, 1)[0]) if self.cut.columns > 1 else None
        if batch and self.plan.length(batch) > self.cut.columns:
            both = {TIME, *outer_names([batch])}
            self.spread = {x.array for x in recurrence.moving if any(both <= at.variables for at in x.indices)}
        if self.cut.in_turn:
            self._map_tiles_in_turn(name, recurrence)
            return
        phases = self._split(name)
        self._separate(phases, self.depth)
        for phase in phases:
            blocks, across = self._around(phase, self.depth), None
            if phase in self.made["tile"] and self.cut.columns > 1:
                blocks[-1], across = self._split_columns(blocks[-1], phase)
            if phase == self.made["tile"][-1] and recurrence.times.length.is_constant:
                self.plan.take("reverse", phase, why="The tiles that were read last are still in the cache.")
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
        if not all(exit_of(self.plan.state, self.plan.state.loop(again)) for again in self.made["again"]):
            raise Declined("the serial loop that follows a failed check would run every time")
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
        operands -= self.spread
        read = {access.array for access in accesses_under(state, top) if not access.writes}
        shared, ahead = [], []
        for name in dict.fromkeys(access.array for loop in chunks for access in accesses_under(state, loop)):
            if name not in self.old_arrays and _is_within(state, name, top):
                shared += [name] * (not any(_is_within(state, name, loop) for loop in chunks))
            elif name in operands:
                shared += [name] * (name in self.old_arrays or not self.cut.in_turn)
            elif name not in self.old_arrays and name not in written_under(state, [top]):
                ahead.append(name)
            elif name not in self.old_arrays and name in read and not self.cut.in_turn:
                shared.insert(0, name)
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


def _misalignment(recurrence: Recurrence) -> int:
    """What to add to the loop's value, so that it counts the elements of its first array from a tile's edge."""
    for element in recurrence.moving[:1]:
        if (offset := element.indices[-1] - index(TIME)).is_constant:
            return offset.constant if recurrence.times.step > 0 else -offset.constant - 1
    return 0
