"""Random steps, most of which suit the schedule at hand."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from random import Random

from polysched.errors import ArgumentError, BudgetExceeded, DeviceLimit, IllegalSchedule
from polysched.model.tree import BLOCKS, THREADS, VIRTUAL
from polysched.passes.step import Step
from polysched.schedule import Schedule
from polysched.views.tables import LoopInfo

REFUSALS = (ArgumentError, BudgetExceeded, DeviceLimit, IllegalSchedule)
REORDERING = (
    "tile", "split", "reorder", "reorder", "skew", "shift", "reverse", "merge", "flatten", "fuse", "fuse", "distribute",
    "move", "inline", "compute_at", "compute_at", "privatize", "unroll", "split_tail", "adopt", "mark_scalars",
)  # fmt: skip
MAPPING = ("bind", "bind", "bind", "bind", "stage", "stage", "stage", "vectorize", "vectorize", "map_elementwise")
REDUCING = ("reduce", "reduce", "split_reduction", "carry", "map_rows", "assume", "branch")
KINDS = tuple(dict.fromkeys(REORDERING + MAPPING + REDUCING))


def random_kinds(rng: Random) -> list[str]:
    """The names of some steps: in any order at all, or roughly as a person would map a nest to a GPU."""
    if (style := rng.random()) < 0.35:
        return rng.choices(REORDERING + MAPPING, k=rng.randint(3, 9))
    if style < 0.5:
        return [*rng.choices(REDUCING, k=rng.randint(2, 4)), "bind", *rng.choices(KINDS, k=rng.randint(1, 4))]
    first = [*rng.choices(REORDERING, k=rng.randrange(3)), rng.choice(["tile", "tile", "split", "map_elementwise"])]
    rest = ["bind", "bind", "stage", *rng.choices(MAPPING, k=rng.randint(1, 4)), *rng.sample(REORDERING, 2)]
    return first + rng.sample(rest, len(rest))


def random_step(rng: Random, schedule: Schedule, kind: str) -> Step | None:
    """A step of this kind, or None if the schedule has nothing to try it on."""
    chooser = _Chooser(rng, schedule)
    return getattr(chooser, kind)() if chooser.loops else Step(kind) if kind == "mark_scalars" else None


def random_schedule(rng: Random, schedule: Schedule) -> Schedule:
    """The schedule after those of a few random steps that it accepts."""
    way = [schedule]
    for kind in random_kinds(rng):
        if step := random_step(rng, way[-1], kind):
            with suppress(*REFUSALS):
                way.append(way[-1].apply(step))
    return last_that_fits(way)


def last_that_fits(way: Sequence[Schedule]) -> Schedule:
    """Some limits show only when a schedule is compiled."""
    for schedule in reversed(way[1:]):
        with suppress(BudgetExceeded, DeviceLimit):
            schedule.compile(target="sim")
            return schedule
    return way[0]


class _Chooser:
    def __init__(self, rng: Random, schedule: Schedule) -> None:
        self.rng, self.schedule, self.state = rng, schedule, schedule._state
        self.loops = list(self.state.loops)
        self.around = {
            name: [outer.name for outer in self.state.places_under(loop)[0].loops_above(loop)]
            for name, loop in self.state.loops.items()
        }

    def loop(self, suits: Callable[[LoopInfo], bool] = lambda info: True) -> str:
        """Nine times in ten, a loop that `suits`, if there is one."""
        shuffled, table = self.rng.sample(self.loops, len(self.loops)), self.schedule.loops()
        return next((name for name in shuffled if self.rng.random() < 0.9 and suits(table[name])), shuffled[0])

    def nest(self, most: int) -> list[str]:
        """Up to `most` loops, each inside the one before."""
        inner = max(self.rng.choices(self.loops, k=2), key=lambda name: len(self.around[name]))
        return [*self.around[inner], inner][-most:]

    def siblings(self) -> tuple[str, str] | None:
        pairs = [(a, b) for a in self.loops for b in self.loops if a != b and self.around[a] == self.around[b]]
        return self.rng.choice(pairs) if pairs else None

    def statement(self, loop: str) -> str:
        return self.rng.choice(self.state.places_under(self.state.loops[loop])).leaf.statement

    def array(self, loop: str) -> str:
        names = [access.array for access in self.state.statements[self.statement(loop)].accesses]
        return self.rng.choice(names or list(self.state.arrays) or [""])

    def temporary(self) -> str:
        made = [name for name, array in self.state.arrays.items() if array.role != "argument"]
        return self.rng.choice(made) if made and self.rng.random() < 0.85 else self.array(self.loop())

    def factor(self) -> int:
        return self.rng.choice([1, 2, 2, 3, 4, 4, 4, 5, 8])

    def tile(self) -> Step:
        return Step("tile", {name: self.factor() for name in self.nest(self.rng.choice([1, 2, 2, 3]))})

    def split(self) -> Step:
        return Step("split", self.loop(), self.factor())

    def reorder(self) -> Step:
        nest = self.nest(self.rng.choice([2, 2, 3, 4]))
        return Step("reorder", *(nest[::-1] if len(nest) < 3 else self.rng.sample(nest, len(nest))))

    def skew(self) -> Step | None:
        if len(nest := self.nest(2)) < 2:
            return None
        by, loop = nest if self.rng.random() < 0.7 else nest[::-1]
        return Step("skew", loop, by=by, factor=self.rng.choice([None, None, 2, -1]))

    def shift(self) -> Step:
        loop = self.loop()
        return Step(
            "shift", loop, self.rng.choice([-2, -1, 1, 3]), statements=self.rng.choice([None, [self.statement(loop)]])
        )

    def reverse(self) -> Step:
        return Step("reverse", self.loop())

    def merge(self, name: str = "merge") -> Step | None:
        return Step(name, *nest) if len(nest := self.nest(self.rng.choice([2, 2, 3]))) > 1 else None

    def flatten(self) -> Step | None:
        return self.merge("flatten")

    def fuse(self) -> Step | None:
        return Step("fuse", *pair) if (pair := self.siblings()) else None

    def distribute(self) -> Step:
        return Step("distribute", self.loop(lambda info: len(info.statements) > 1))

    def move(self) -> Step:
        item, other = self.rng.choice([self.siblings(), None]) or map(self.statement, [self.loop()] * 2)
        return Step("move", item, **{self.rng.choice(["before", "after"]): other})

    def inline(self) -> Step:
        return Step("inline", self.temporary())

    def compute_at(self) -> Step:
        array = self.temporary()

        def only_reads(info: LoopInfo) -> bool:
            accesses = (access for name in info.statements for access in self.state.statements[name].accesses)
            return {access.writes for access in accesses if access.array == array} == {False}

        return Step("compute_at", array, self.loop(only_reads))

    def privatize(self) -> Step:
        return Step("privatize", self.temporary())

    def unroll(self) -> Step:
        return Step("unroll", self.loop(lambda info: not info.binding), *self.rng.choice([[], [2], [3]]))

    def split_tail(self) -> Step:
        return Step("split_tail", self.loop(lambda info: not info.binding), width=self.rng.choice([None, 2, 3, 4]))

    def adopt(self) -> Step:
        return Step("adopt", self.schedule.text)

    def mark_scalars(self) -> Step:
        return Step("mark_scalars")

    def vectorize(self) -> Step:
        outer = {name for names in self.around.values() for name in names} if self.rng.random() < 0.8 else ()
        loop = self.loop(lambda info: info.name not in outer and info.parallel and not info.binding)
        return Step("vectorize", loop, width=self.rng.choice([None, None, 2, 4, 4, 8]))

    def bind(self) -> Step:
        loop = self.loop(lambda info: info.parallel and not info.binding and not info.vector)
        nested = [name for name in self.loops if name in self.around[loop] or loop in self.around[name]]
        taken = {self.state.loops[name].binding for name in nested}
        short = isinstance(self.schedule.loops()[loop].extent, int) and not loop.endswith((".tile", ".outer"))
        kinds = [THREADS] * 5 + [(VIRTUAL,), BLOCKS] if short else [BLOCKS] * 4 + [THREADS]
        axes = list(self.rng.choice(kinds))
        free = [axis for axis in axes if axis not in taken] or axes
        return Step("bind", {loop: free[0] if self.rng.random() < 0.7 else self.rng.choice(free)})

    def stage(self) -> Step:
        loop = self.loop(lambda info: self.rng.random() < 0.4 or info.name.endswith((".tile", ".outer", ".block")))
        scope = self.rng.choice(["shared", "shared", "shared", "warp", "register", "register"])
        return Step("stage", self.array(loop), scope=scope, at=loop if self.rng.random() < 0.95 else None)

    def map_elementwise(self) -> Step:
        rank = self.rng.choice([1, 2, 2])
        thread, step, virtual = (self.rng.choices(each, k=rank) for each in ([1, 2, 3, 4], [1, 1, 2, 4], [1, 1, 2]))
        block = [a * b * c for a, b, c in zip(thread, step, virtual, strict=True)]
        return Step("map_elementwise", block=block, thread=thread, step=step)

    def reduce(self) -> Step:
        return Step("reduce", self.loop(lambda info: not info.parallel))

    def split_reduction(self) -> Step:
        return Step("split_reduction", self.loop(lambda info: not info.parallel), self.factor())

    def carry(self) -> Step:
        return Step("carry", self.loop(lambda info: not info.parallel))

    def map_rows(self) -> Step:
        thread = [self.rng.choice([1, 2, 4]), self.rng.choice([1, 2, 4, 32])]
        step = [1, self.rng.choice([1, 2, 4])]
        block = [thread[0], thread[1] * step[1] * self.rng.choice([1, 2])]
        return Step("map_rows", self.loop(lambda info: not info.outer), block=block, thread=thread, step=step)

    def assume(self) -> Step:
        loop = self.loop(lambda info: not isinstance(info.extent, int))
        return Step("assume", loop, **{self.rng.choice(["least", "most", "multiple"]): self.rng.choice([2, 4, 16])})

    def branch(self) -> Step:
        nest = self.nest(3)
        return Step("branch", nest[0], by=self.rng.choice(nest), most=self.factor())
