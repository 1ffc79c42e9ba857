"""Seeded random steps, most of which suit the schedule at hand, and a check of the witness in a refusal."""

import islpy as isl

from polysched import Step
from polysched.model.affine import to_set
from polysched.model.index import Index, all_of, equal, index
from polysched.model.tree import BLOCKS, THREADS, VIRTUAL

REORDERING = (
    "tile", "split", "reorder", "reorder", "skew", "shift", "reverse", "merge", "flatten", "fuse", "fuse", "distribute",
    "move", "inline", "compute_at", "compute_at", "privatize", "unroll", "split_tail", "adopt", "mark_scalars",
)  # fmt: skip
MAPPING = ("bind", "bind", "bind", "bind", "stage", "stage", "stage", "vectorize", "vectorize", "map_elementwise")


def random_kinds(rng):
    """The names of some steps: in any order at all, or roughly as a person would map a nest to a GPU."""
    if rng.random() < 0.35:
        return rng.choices(REORDERING + MAPPING, k=rng.randint(3, 9))
    first = [*rng.choices(REORDERING, k=rng.randrange(3)), rng.choice(["tile", "tile", "split", "map_elementwise"])]
    rest = ["bind", "bind", "stage", *rng.choices(MAPPING, k=rng.randint(1, 4)), *rng.sample(REORDERING, 2)]
    return first + rng.sample(rest, len(rest))


def random_step(rng, schedule, kind):
    """A step of this kind, or None if the schedule has nothing to try it on."""
    chooser = _Chooser(rng, schedule)
    return getattr(chooser, kind)() if chooser.loops else None


class _Chooser:
    def __init__(self, rng, schedule):
        self.rng, self.schedule, self.state = rng, schedule, schedule._state
        self.loops = list(self.state.loops)
        self.around = {
            name: [outer.name for outer in self.state.places_under(loop)[0].loops_above(loop)]
            for name, loop in self.state.loops.items()
        }

    def loop(self, suits=lambda info: True):
        """Nine times in ten, a loop that `suits`, if there is one."""
        shuffled, table = self.rng.sample(self.loops, len(self.loops)), self.schedule.loops()
        return next((name for name in shuffled if self.rng.random() < 0.9 and suits(table[name])), shuffled[0])

    def nest(self, most):
        """Up to `most` loops, each inside the one before."""
        inner = max(self.rng.choices(self.loops, k=2), key=lambda name: len(self.around[name]))
        return [*self.around[inner], inner][-most:]

    def siblings(self):
        pairs = [(a, b) for a in self.loops for b in self.loops if a != b and self.around[a] == self.around[b]]
        return self.rng.choice(pairs) if pairs else None

    def statement(self, loop):
        return self.rng.choice(self.state.places_under(self.state.loops[loop])).leaf.statement

    def array(self, loop):
        return self.rng.choice(self.state.statements[self.statement(loop)].accesses).array

    def temporary(self):
        made = [name for name, array in self.state.arrays.items() if array.role != "argument"]
        return self.rng.choice(made) if made and self.rng.random() < 0.85 else self.array(self.loop())

    def factor(self):
        return self.rng.choice([1, 2, 2, 3, 4, 4, 4, 5, 8])

    def tile(self):
        return Step("tile", {name: self.factor() for name in self.nest(self.rng.choice([1, 2, 2, 3]))})

    def split(self):
        return Step("split", self.loop(), self.factor())

    def reorder(self):
        nest = self.nest(self.rng.choice([2, 2, 3, 4]))
        return Step("reorder", *(nest[::-1] if len(nest) < 3 else self.rng.sample(nest, len(nest))))

    def skew(self):
        if len(nest := self.nest(2)) < 2:
            return None
        by, loop = nest if self.rng.random() < 0.7 else nest[::-1]
        return Step("skew", loop, by=by, factor=self.rng.choice([None, None, 2, -1]))

    def shift(self):
        loop = self.loop()
        return Step("shift", loop, self.rng.choice([-2, -1, 1, 3]), statements=self.rng.choice([None, [self.statement(loop)]]))

    def reverse(self):
        return Step("reverse", self.loop())

    def merge(self, name="merge"):
        return Step(name, *nest) if len(nest := self.nest(self.rng.choice([2, 2, 3]))) > 1 else None

    def flatten(self):
        return self.merge("flatten")

    def fuse(self):
        return (pair := self.siblings()) and Step("fuse", *pair)

    def distribute(self):
        return Step("distribute", self.loop(lambda info: len(info.statements) > 1))

    def move(self):
        item, other = self.rng.choice([self.siblings(), None]) or map(self.statement, [self.loop()] * 2)
        return Step("move", item, **{self.rng.choice(["before", "after"]): other})

    def inline(self):
        return Step("inline", self.temporary())

    def compute_at(self):
        array = self.temporary()

        def only_reads(info):
            accesses = (access for name in info.statements for access in self.state.statements[name].accesses)
            return {access.writes for access in accesses if access.array == array} == {False}

        return Step("compute_at", array, self.loop(only_reads))

    def privatize(self):
        return Step("privatize", self.temporary())

    def unroll(self):
        return Step("unroll", self.loop(lambda info: not info.binding), *self.rng.choice([[], [2], [3]]))

    def split_tail(self):
        return Step("split_tail", self.loop(lambda info: not info.binding), width=self.rng.choice([None, 2, 3, 4]))

    def adopt(self):
        return Step("adopt", self.schedule.text)

    def mark_scalars(self):
        return Step("mark_scalars")

    def vectorize(self):
        outer = {name for names in self.around.values() for name in names} if self.rng.random() < 0.8 else ()
        loop = self.loop(lambda info: info.name not in outer and info.parallel and not info.binding)
        return Step("vectorize", loop, width=self.rng.choice([None, None, 2, 4, 4, 8]))

    def bind(self):
        loop = self.loop(lambda info: info.parallel and not info.binding and not info.vector)
        nested = [name for name in self.loops if name in self.around[loop] or loop in self.around[name]]
        taken = {self.state.loops[name].binding for name in nested}
        short = isinstance(self.schedule.loops()[loop].extent, int) and not loop.endswith((".tile", ".outer"))
        kinds = [THREADS] * 5 + [[VIRTUAL], BLOCKS] if short else [BLOCKS] * 4 + [THREADS]
        axes = self.rng.choice(kinds)
        free = [axis for axis in axes if axis not in taken] or axes
        return Step("bind", {loop: free[0] if self.rng.random() < 0.7 else self.rng.choice(free)})

    def stage(self):
        loop = self.loop(lambda info: self.rng.random() < 0.4 or info.name.endswith((".tile", ".outer", ".block")))
        scope = self.rng.choice(["shared", "shared", "shared", "warp", "register", "register"])
        return Step("stage", self.array(loop), scope=scope, at=loop if self.rng.random() < 0.95 else None)

    def map_elementwise(self):
        rank = self.rng.choice([1, 2, 2])
        thread, step, virtual = (self.rng.choices(each, k=rank) for each in ([1, 2, 3, 4], [1, 1, 2, 4], [1, 1, 2]))
        block = [a * b * c for a, b, c in zip(thread, step, virtual, strict=True)]
        return Step("map_elementwise", block=block, thread=thread, step=step)


def check_witness(schedule, refusal):
    """Both instances exist at the refusal's sizes, they touch its element, and the source runs first in `schedule`.

    It evaluates subscripts and the exported tree at the two points, and asks nothing of the dependence analysis.
    """
    state, times, touched = schedule._state, [], []
    for instance in refusal.source, refusal.sink:
        statement, values = state.statements[instance.statement], refusal.sizes | instance.iterators
        assert tuple(instance.iterators) == statement.iterators, f"{instance} has other iterators"
        fixed = all_of(*(equal(index(name), value) for name, value in values.items()))
        point = to_set(fixed, statement.name, statement.iterators).intersect_params(state.sizes.context)
        assert not point.is_empty() and point.is_subset(statement.domain), f"{instance} does not exist"
        time = isl.UnionSet.from_set(point).apply(schedule.tree.get_map()).sample_point()
        times.append([time.get_coordinate_val(isl.dim_type.set, n).to_python() for n in range(_rank(time))])
        touched.append([a.writes for a in statement.accesses if _reaches(a, values, refusal)])
    assert all(touched) and any(touched[0] + touched[1]), "the two instances do not conflict"
    assert times[0] < times[1], "the source does not run first"


def _rank(point):
    return point.get_space().dim(isl.dim_type.set)


def _reaches(access, values, refusal):
    """A subscript that is data may reach any position."""
    if access.array != refusal.array or not access.element.guard.evaluate(values):
        return False
    pairs = zip(access.element.subscripts, refusal.element, strict=True) if refusal.element is not None else ()
    return all(not isinstance(subscript, Index) or subscript.evaluate(values) == at for subscript, at in pairs)
