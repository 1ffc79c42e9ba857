"""Bring the statements of a chain into common coordinates.

    for a, c:     s[a, c] = 0;  for k: s[a, c] += q[a, k]*x[c, k]       a table
    for e:        m[e] = -inf;  for f: m[e] = maximum(m[e], s[e, f])    a fold
    for g, d:     o[g, d] = 0;  for h: o[g, d] += exp(s[g, h] - m[g])*v[h, d]

The folds go over one *column* axis: `c`, `f` and `h`. The axes that every result has are *rows*: `a`, `e` and `g`. A
*table* has a value for each row and column. Any other axis, such as `k` or `d`, is a statement's own. Which loop is
which follows from the subscripts by which a statement reads what another has written.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from polysched.analysis.folds import Update, update_of
from polysched.analysis.liveness import users
from polysched.analysis.spans import fixed_span, in_loops, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_set, to_map, to_set
from polysched.model.expressions import Element, Expression, loads_of, variables_of
from polysched.model.index import ONE, TRUE, Index, all_of, at_least, index, less
from polysched.model.state import State
from polysched.model.statements import Assign, substituted
from polysched.model.tree import Loop, Place, shared_loops
from polysched.polyhedra.sets import SET, axis, union

COLUMN = "@column"


@dataclass(frozen=True)
class Member:
    """A statement in terms of the variables of its `axes`, outermost first, and of the loops around the chain.

    It runs at `points`, which has a dimension for each of those loops and then for each axis.
    """

    place: Place
    body: Assign
    axes: tuple[str, ...]
    points: isl.Set

    @property
    def name(self) -> str:
        return self.place.leaf.statement

    @property
    def kept(self) -> list[str]:
        """The axes along which its target moves."""
        return [name for name in self.axes if name in variables_of(self.body.target)]

    def renamed(self, names: Mapping[str, str]) -> "Member":
        body = substituted(self.body, {old: index(new) for old, new in names.items()})
        assert isinstance(body, Assign)
        return replace(self, body=body, axes=tuple(names[name] for name in self.axes))


@dataclass(frozen=True)
class Link:
    """What gives an array its values: a fold or an assignment, and the assignment that starts a fold's accumulator."""

    main: Member
    start: Member | None

    @property
    def target(self) -> Element:
        return self.main.body.target

    @property
    def update(self) -> Update:
        found = update_of(self.main.body)
        assert found is not None
        return found

    @property
    def members(self) -> list[Member]:
        return [self.start, self.main] if self.start else [self.main]


class Chain:
    """The `tables` and `folds` of the named statements, in their order. Making one raises unless they are a chain.

    `extents` bounds each axis, all of which count from 0 or more. `has_row` says which rows there are, and
    `has_column` which columns each of them has.
    """

    def __init__(self, state: State, statements: Sequence[str], outer: Sequence[Loop] | None = None) -> None:
        self.state = state
        places = sorted((_only_place(state, name) for name in dict.fromkeys(statements)), key=state.places.index)
        starts = [start_of(state, place) for place in places]
        self.outer = tuple(_loops_around(state, places, starts) if outer is None else outer)
        self._around = outer_names(self.outer)
        self.tables: list[Link] = []
        self.folds: list[Link] = []
        self._align([self._link(place, start) for place, start in zip(places, starts, strict=True)])
        self._name_axes()
        self._check_accesses()
        self._find_domains()

    @property
    def links(self) -> list[Link]:
        return [*self.tables, *self.folds]

    @property
    def members(self) -> list[Member]:
        return [member for link in self.links for member in link.members]

    @property
    def width_axes(self) -> list[str]:
        """The axes along which a fold has several results in a row."""
        return list(dict.fromkeys(name for link in self.folds for name in self.own_axes(link.main)))

    def own_axes(self, member: Member) -> list[str]:
        return [name for name in member.axes if name != COLUMN and name not in self.rows]

    def points(self, condition: Index, axes: Sequence[str]) -> isl.Set:
        """`{ [the loops around, axes] : condition }`"""
        return to_set(condition, None, [*self._around, *axes])

    def condition(self, points: isl.Set, axes: Sequence[str], known: isl.Set) -> Index:
        return from_set(points, [*self._around, *axes], self.state.sizes.given(known))

    def box(self, axes: Sequence[str]) -> Index:
        return all_of(*(all_of(at_least(index(x), 0), less(index(x), self.extents[x])) for x in axes))

    def _member(self, place: Place) -> Member:
        """With a variable for each loop that has several iterations."""
        state, loops = self.state, place.loops[len(self.outer) :]
        body = state.statements[place.leaf.statement].substituted(in_loops(state, place)).body
        points, axes, fixed = place.times(place.loops).range(), list[str](), {}
        for name in outer_names(loops):
            position = len(self._around) + len(axes)
            if (value := points.plain_get_val_if_fixed(SET, position)).is_int():
                fixed[name], points = index(value.to_python()), points.project_out(SET, position, 1)
            else:
                axes.append(name)
        body = substituted(body, fixed)
        if not isinstance(body, Assign) or body.target.children or body.target.guard != TRUE:
            raise IllegalSchedule(f"needs plain assignments, unlike {place.leaf.statement}")
        return Member(place, body, tuple(axes), points)

    def _link(self, place: Place, start: Place | None) -> Link:
        main = self._member(place)
        if start is None:
            return Link(main, None)
        first = self._member(start)
        if len(first.axes) != len(main.kept):
            return Link(main, None)
        first = first.renamed(dict(zip(first.axes, main.kept, strict=True)))
        return Link(main, first if first.body.target is main.body.target else None)

    def _align(self, links: list[Link]) -> None:
        """From the last statement back, give each the variables of one that reads it, or that reads what it reads."""
        for number, link in reversed(list(enumerate(links))):
            main, later = link.main, [one.main for one in self.links]
            reads = [load for one in later for load in loads_of(one.body.value) if load.array == link.target.array]
            names = _matched(link.target, reads[0], main.axes) if reads else _by_operands(main, later)
            if names is None:
                raise IllegalSchedule(f"cannot tell which rows of {main.name} go with those of {later[0].name}")
            summed = [name for name in main.axes if name not in main.kept]
            is_table = any(names.get(name) == COLUMN for name in main.kept)
            if summed and update_of(main.body) is None:
                raise IllegalSchedule(f"needs {main.name} to fold terms into one element, or to assign each once")
            if not is_table:
                if len(summed) != 1:
                    detail = "Flatten its loops first." if summed else ""
                    raise IllegalSchedule(f"needs {main.name} to fold along one loop", detail=detail)
                names[summed[0]] = COLUMN
            names = {name: names.get(name, f"{name}@{number}") for name in main.axes}
            if len(set(names.values())) < len(names):
                raise IllegalSchedule(f"needs all of {link.target.array} to be read, and not only a diagonal")
            link = Link(main.renamed(names), link.start and link.start.renamed(names))
            (self.tables if is_table else self.folds).insert(0, link)

    def _name_axes(self) -> None:
        """A new loop will be named after its axis."""
        rows = [name for name in self.folds[0].main.kept if all(name in link.main.kept for link in self.links)]
        names = {COLUMN: COLUMN} | {name: f"@row{n if len(rows) > 1 else ''}" for n, name in enumerate(rows)}
        for role, links in ("depth", self.tables), ("width", self.folds):
            for name in (name for link in links for name in link.main.axes if name not in names):
                names[name] = f"@{role}#{len(names)}"
            links[:] = [Link(one.main.renamed(names), one.start and one.start.renamed(names)) for one in links]
        self.rows = [names[name] for name in rows]

    def _check_accesses(self) -> None:
        """Each statement reads of the chain's arrays only its own target, and an earlier one's for its own row."""
        state, places = self.state, [member.place for member in self.members]
        written = {state.arrays[link.target.array].storage: link for link in self.links}
        if len(written) < len(self.links):
            raise IllegalSchedule("needs an array of its own for each statement")
        for link in self.links:
            main, is_table = link.main, link in self.tables
            target = to_map(link.target.indices, None, [*self._around, *main.kept]) if _is_affine(link.target) else None
            if main.kept and (target is None or not _is_injective(target, len(self._around))):
                raise IllegalSchedule(f"needs an element of {link.target.array} for each row of {main.name}")
            if is_table and not set(main.kept) <= {*self.rows, COLUMN}:
                raise IllegalSchedule(f"needs one value of {link.target.array} for each row and column")
            is_private = set(users(state, link.target.array)) <= set(places)
            if is_table and (state.arrays[link.target.array].role != "temporary" or not is_private):
                raise IllegalSchedule(f"needs {link.target.array} to be a temporary that only the chain uses")
            if is_table and not link.start and link.target in loads_of(main.body.value):
                raise IllegalSchedule(f"needs one assignment that starts {link.target.array}")
            for member in link.members:
                for load in loads_of(member.body.value):
                    source = written.get(state.arrays[load.array].storage)
                    if source is None or (member is main and load is link.target):
                        continue
                    is_earlier = state.places.index(source.main.place) < state.places.index(member.place)
                    is_of_row = source in self.tables or not (is_table or self.own_axes(source.main))
                    if load is not source.target or not is_earlier or not is_of_row:
                        raise IllegalSchedule(f"needs {member.name} to read {load.array} only for its own row")

    def _find_domains(self) -> None:
        state, around = self.state, len(self._around)
        self.extents: dict[str, Index] = {}
        for name in dict.fromkeys(name for member in self.members for name in member.axes):
            values = union(axis(x.points, around + x.axes.index(name)) for x in self.members if name in x.axes)
            if not state.sizes.given(values.intersect(to_set(less(index("@"), 0), None, ["@"]))).is_empty():
                raise IllegalSchedule("needs loops that count upwards from 0 or more")
            span = fixed_span(values, state.sizes.names)
            self.extents[name] = state.sizes.ranges.simplify(span.first + (span.extent - ONE) * span.stride + ONE)

        rows, cells = self.rows, [*self.rows, COLUMN]
        self.iterations = union(self._over(member, ()) for member in self.members).coalesce()
        self.row_points = union(self._over(member, rows) for link in self.folds for member in link.members).coalesce()
        self.cells = union(self._over(link.main, cells) for link in self.folds).coalesce()
        everywhere = self.iterations.add_dims(SET, len(rows)).intersect(self.points(self.box(rows), rows))
        self.has_row = self.condition(self.row_points, rows, everywhere)
        everywhere = self.row_points.add_dims(SET, 1).intersect(self.points(self.box([COLUMN]), cells))
        self.has_column = self.condition(self.cells, cells, everywhere)

        for link in self.links:
            for member in link.members:
                shared, own = (cells, self.cells) if COLUMN in member.axes else (rows, self.row_points)
                axes = [*shared, *self.own_axes(member)]
                wanted = own.add_dims(SET, len(axes) - len(shared))
                wanted = wanted.intersect(self.points(self.box(self.own_axes(member)), axes))
                found = self._over(member, axes)
                # A table may have more than is read of it.
                differences = [wanted.subtract(found), *([] if link in self.tables else [found.subtract(wanted)])]
                if not all(state.sizes.given(points).is_empty() for points in differences):
                    raise IllegalSchedule(f"needs the same rows and columns for all, unlike those of {member.name}")

    def _over(self, member: Member, axes: Sequence[str]) -> isl.Set:
        """The member's points along some of its axes."""
        values = [index(name) for name in (*self._around, *axes)]
        return member.points.apply(to_map(values, None, [*self._around, *member.axes]))


def start_of(state: State, fold: Place) -> Place | None:
    """The assignment that gives a fold's accumulators their first value, if the fold is the next to use them."""
    body = state.statements[fold.leaf.statement].body
    if (update := update_of(body)) is None:
        return None
    using = users(state, update.target.array)
    if len(state.writes[state.arrays[update.target.array].storage]) != 2 or using.index(fold) != 1:
        return None
    first = state.statements[using[0].leaf.statement].body
    is_start = isinstance(first, Assign) and first.target.array == update.target.array and update_of(first) is None
    return using[0] if is_start and len(state.places_of(using[0].leaf.statement)) == 1 else None


def _only_place(state: State, name: str) -> Place:
    places = state.places_of(name)
    if len(places) != 1 or not all(loop.is_serial and len(loop.dims) == 1 for loop in places[0].loops):
        raise IllegalSchedule(f"needs {name} in one place, with no bound or merged loop around it")
    return places[0]


def _loops_around(state: State, places: Sequence[Place], starts: Iterable[Place | None]) -> list[Loop]:
    """The loops that hold the whole chain, but for those of a nest that holds nothing else."""
    members = [*places, *(start for start in starts if start)]
    around = shared_loops(*members)
    while around and len(around[-1].contents.leaves) == len(members) and len(places) == 1:
        around.pop()
    return around


def _matched(own: Element, other: Element, axes: Sequence[str]) -> dict[str, str] | None:
    """The variables of `other` that stand where `own` has one of the `axes`. Each must be a whole subscript."""
    names = {}
    for mine, theirs in zip(own.subscripts, other.subscripts, strict=True):
        if isinstance(mine, Index) and not mine.variables.isdisjoint(axes):
            if not isinstance(theirs, Index) or not isinstance(mine.atom, str) or not isinstance(theirs.atom, str):
                return None
            names[mine.atom] = theirs.atom
    return names


def _by_operands(member: Member, later: Sequence[Member]) -> dict[str, str] | None:
    """For a fold whose result no later one reads: by an array that both read."""
    if not later or not member.kept:
        return {}
    theirs = [load for one in later for load in loads_of(one.body.value)]
    pairs = ((own, other) for own in loads_of(member.body.value) for other in theirs if own.array == other.array)
    for names in (_matched(own, other, member.axes) for own, other in pairs):
        if names and COLUMN in names.values() and COLUMN not in map(names.get, member.kept):
            return names
    return None


def _is_affine(element: Expression) -> bool:
    return isinstance(element, Element) and all(subscript.is_affine for subscript in element.indices)


def _is_injective(target: isl.Map, around: int) -> bool:
    """Within one iteration of the loops around."""
    iteration = target.domain().identity().project_out(isl.dim_type.out, around, target.dim(isl.dim_type.in_) - around)
    return target.flat_range_product(iteration).is_injective()
