"""Searches through an index, as in a z-buffer: each row keeps an extreme, and notes something where that changes.

    for k:                                  best[...] = depth[...]
      if z[k] < depth[i[k]]:                for k: best[i[k]] = min(best[i[k]], z[k])
        depth[i[k]] = z[k]          ->      for k: writer[i[k]] = min(writer[i[k]], k), if z[k] == best[i[k]]
        colour[i[k]] = c[k]                 for k: depth[i[k]], colour[i[k]] = z[k], c[k], if writer[i[k]] == k

Whatever passes the test overwrites all that an earlier iteration has stored in its row, so only the last to pass has to
store. That is the first to have the row's extreme, or the last if the test allows equality. A NaN passes no test.
"""

from typing import NamedTuple, cast

from polysched.analysis.expansions import Line, points_of
from polysched.analysis.liveness import users
from polysched.analysis.scatters.elections import Election
from polysched.analysis.scatters.expansion import ScatterPasses, Written
from polysched.analysis.scatters.writes import Scatter, checks_in, indexed_arrays, scatter_of, unmasked
from polysched.analysis.spans import in_loops, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.dtypes import BOOL, NAMES
from polysched.model.expressions import (
    Apply,
    Checked,
    Element,
    Expression,
    SomeExpression,
    constant,
    loads_of,
    rewrite,
    substitute,
    test,
    where,
    with_parts,
)
from polysched.model.index import TRUE, Index
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Place

_ORDERS = "less", "less_equal", "greater", "greater_equal"


class DepthTest(NamedTuple):
    """At `place`, the `flag` is set where all `conditions` hold and so does the `comparison` of `term` and `extreme`.

    All are in terms of the `outer_names` of the loops.
    """

    place: Place
    flag: Element
    conditions: tuple[Expression, ...]
    comparison: Apply
    term: Expression
    extreme: Element

    @property
    def checks(self) -> list[Checked]:
        return checks_in([*self.conditions, self.comparison])


def depth_test_in(state: State, top: Loop) -> DepthTest | None:
    """The first statement that compares with an element of an array that the loop writes through an index."""
    written = indexed_arrays(state, top)
    for place in state.places_under(top):
        body = state.statements[place.leaf.statement].body
        if not isinstance(body, Assign) or body.target.dtype != BOOL or body.target.children:
            continue
        values = in_loops(state, place)
        parts = _parts(substitute(body.value, values))
        for part in (part for part in parts if isinstance(part, Apply) and part.operation in _ORDERS):
            for term, extreme in part.operands, part.operands[::-1]:
                if isinstance(extreme, Element) and extreme.array in written and extreme.children:
                    others = tuple(other for other in parts if other is not part)
                    return DepthTest(place, substitute(body.target, values), others, part, term, extreme)
    return None


def _parts(condition: Expression) -> list[Expression]:
    """Those of a conjunction, which Python's `and` spells as a choice."""
    match condition:
        case Apply(_, "logical_and", (first, second)) if first.dtype == BOOL:
            return [*_parts(first), *_parts(second)]
        case Apply(_, "where", (first, second, otherwise)) if otherwise is constant(False, BOOL):
            return [*_parts(first), *_parts(second)]
    return [condition]


def located(state: State, top: Loop) -> ScatterPasses:
    """The passes of the step `locate`, for a loop that writes through an index."""
    if (found := depth_test_in(state, top)) is None:
        raise IllegalSchedule(f"needs a comparison with an element that {top.name} writes through an index")
    stores = _stores(state, top, found)
    keeping = _keeping(found, stores)
    others = (one for one in stores[keeping].conditions if one is not found.flag)
    conditions = tuple(dict.fromkeys([*found.conditions, *others, found.comparison]))
    expansion = ScatterPasses(state, top, {**stores, keeping: Scatter(found.extreme, conditions, found.term)})
    _check_rows(expansion, found, stores)

    written = next(one for one in expansion.written if keeping in one.scatters)
    table = expansion.array(f"{written.array.name}_best", written.array.dtype, written.shape(written.free))
    copy = Assign(written.each(table, written.free), written.own(written.free))
    expansion.add("clear", [written.over_table("clear", copy, written.free)])
    best = written.entry(table, written.scatters[keeping], written.free)
    operands = tuple(best if one is found.extreme else one for one in found.comparison.operands)
    is_better = test(found.comparison.operation.removesuffix("_equal"), *operands)
    search = Scatter(best, conditions, where(is_better, found.term, best))
    expansion.add("search", [Line("best", search.body, (keeping,), keeping.loops)])

    election = Election(expansion, written)
    takes_ties = found.comparison.operation.endswith("_equal")
    writers = election.among(test("equal", found.term, best), last=takes_ties)
    by_winner = {found.flag: election.wins(writers, keeping)}
    lines = []
    for place, store in stores.items():
        target = with_parts(store.target, by_winner)
        assert isinstance(target, Element)
        lines.append(Line("elected", Assign(target, with_parts(store.body.value, by_winner)), (place,), place.loops))
    expansion.add("write", lines)
    return expansion


def _stores(state: State, top: Loop, found: DepthTest) -> dict[Place, Scatter]:
    """All statements but the test, which comes first. They store under its flag, and read none of their arrays."""
    first, *places = state.places_under(top)
    flag, written = found.flag.array, {*indexed_arrays(state, top), found.flag.array}
    is_private = state.arrays[flag].role == "temporary" and all(place.is_under(top) for place in users(state, flag))
    if first is not found.place or not is_private or found.flag.guard != TRUE:
        raise IllegalSchedule(
            f"needs the test in {flag} first, and for {top.name} alone", detail="Distribute it first."
        )
    if any(state.arrays[name].overlap is not None for name in written):
        raise IllegalSchedule("needs the arrays that it writes to overlap no other argument")

    stores, reads = {}, [*found.conditions, found.term, *found.extreme.children]
    for place in places:
        scatter = scatter_of(state.statements[place.leaf.statement].body)
        store = scatter and scatter.in_loops(state, place)
        if not store or not store.target.children or found.flag not in store.conditions or not store.is_store:
            raise IllegalSchedule(f"needs only stores through an index under the test, unlike {place.leaf.statement}")
        stores[place] = store = _with_checks_of_test(store, found)
        if not set(checks_in([store.value])).issubset(found.checks):  # Only the winner's would be checked.
            raise IllegalSchedule(f"needs a value in {place.leaf.statement} that cannot fail")
        reads += [store.value, *(one for one in store.conditions if one is not found.flag)]
        reads += _bare(store.target).children
    if any(load.array in written for root in reads for load in loads_of(root)):
        raise IllegalSchedule(f"needs the arrays that {top.name} writes to be read by the comparison alone")
    return stores


def _keeping(found: DepthTest, stores: dict[Place, Scatter]) -> Place:
    """The statement that keeps the extreme."""
    extreme = found.extreme
    place, *others = (place for place, store in stores.items() if store.target.array == extreme.array)
    is_same = _bare(stores[place].target) is _bare(extreme) and _bare(stores[place].value) is _bare(found.term)
    is_real = extreme.dtype in NAMES and extreme.dtype.kind not in "bc"
    if others or not is_same or not is_real or extreme.guard != TRUE:
        raise IllegalSchedule(f"needs one store to {extreme.array}, of the number that is compared and to its element")
    return place


def _check_rows(expansion: ScatterPasses, found: DepthTest, stores: dict[Place, Scatter]) -> None:
    """Raise unless all iterations that pass the test in one row write the same elements, and those of no other row."""
    steady = {*outer_names(expansion.outer), *expansion.sizes.names}
    loops, points = found.place.loops, points_of([found.place], found.place.loops)

    def row(written: Written, target: Element) -> dict[int, Index | Expression]:
        subscripts = {n: _bare(target).subscripts[n] for n in sorted(written.chosen)}
        return {n: at for n, at in subscripts.items() if not isinstance(at, Index) or not at.variables <= steady}

    rows, conditions = set(), {frozenset(store.conditions) for store in stores.values()}
    for written in expansion.written:
        axes, rests = set(), set()
        for place in written.places:
            store = stores[place]
            own = row(written, store.target)
            rows.add(tuple(own.values()))
            axes.add(tuple(own))
            rests.add(tuple(store.target.subscripts[n] for n in written.chosen if n not in own))
            runs_alike = place.loops[: len(loops)] == written.row_loops(place) == loops
            if not runs_alike or not points_of([place], loops).is_equal(points) or store.target.guard != TRUE:
                raise IllegalSchedule(f"needs {place.leaf.statement} to run wherever the test does")
        are_apart = all(isinstance(at, Index) and at.is_constant for rest in rests for at in rest)
        if len(axes) > 1 or len(rests) < len(written.places) or not are_apart:
            raise IllegalSchedule(f"needs the stores to {written.array.name} to be to different elements of a row")
    if len(rows) > 1 or len(conditions) > 1:
        raise IllegalSchedule("needs all stores to have the index and the conditions of the extreme")


def _with_checks_of_test(store: Scatter, found: DepthTest) -> Scatter:
    """The branch checks its subscripts again. Where the test has made the same check, that one takes its place."""
    holding = {part for one in (*found.conditions, *store.conditions) for part in _parts(one)}
    made = {_bare(check): check for check in found.checks if _masks(check) <= holding}
    again = {
        check: made[_bare(check)]
        for check in checks_in([store.target, *store.conditions, store.value])
        if _bare(check) in made
    }
    target = with_parts(store.target, again)
    assert isinstance(target, Element)
    return Scatter(target, tuple(with_parts(one, again) for one in store.conditions), with_parts(store.value, again))


def _masks(check: Checked) -> set[Expression]:
    """The conditions of the branches around a check, without which it reports no fault."""
    valid, masks = check.valid, set[Expression]()
    while (inner := unmasked(valid))[0] is not valid:
        valid = inner[0]
        masks.update(part for mask in inner[1] for part in _parts(mask))
    return masks


def _bare(root: SomeExpression) -> SomeExpression:
    """With each check as it would be outside all branches, and without the line that it names."""

    def change(node: Expression) -> Expression:
        if not isinstance(node, Checked):
            return node
        value, valid, masked = node.value, node.valid, None
        while valid is not masked:  # Each branch around has added a mask, and a choice of 0 where the check fails.
            masked, valid = valid, unmasked(valid)[0]
            match value:
                case Apply(_, "where", (holds, inner, zero)) if holds is valid and zero is constant(0, inner.dtype):
                    value = inner
        return type(node)(node.dtype, value, valid, "")

    return cast(SomeExpression, rewrite(root, change))
