"""The positions where a mask holds, in one pass.

The front end scans the mask, and then finds each position by bisecting the ranks, which suits thousands of threads.
One core does better to note the positions as it counts:

    for j: ranks[j] = ranks[j - 1] + mask[j]          filled = 0
    count = ranks[length - 1]                         for j < length
    for n < count                               ->      positions[filled] = j
      positions[n] = 0                                  filled += mask[j]
      for each bit: probe the ranks                   count = filled

The store needs no branch, since a position that the mask does not pick is overwritten by the next. The last such one
lands at `count`. From there on the positions start with no value, so nothing may depend on them.
"""

from polysched.analysis.expansions import Expansion, Line
from polysched.analysis.folds import converted
from polysched.analysis.liveness import users
from polysched.analysis.spans import in_loops, loop_spans, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.dtypes import BOOL, INT64, UINT64
from polysched.model.expressions import (
    Apply,
    Constant,
    Element,
    Expression,
    IndexValue,
    Unspecified,
    apply,
    constant,
    loads_of,
    subscript_value,
    test,
    unspecified,
    variables_of,
    where,
    with_parts,
)
from polysched.model.index import ZERO, Index, at_least, index, maximum
from polysched.model.state import State
from polysched.model.statements import Assign, substituted
from polysched.model.tree import Leaf, Loop, Place, Sequence

_ZERO, _ONE = constant(0, INT64), constant(1, INT64)


def compacted(state: State, top: Loop) -> Expansion:
    """The passes for the loop `top` that bisects, and for the count and the scan before it."""
    scan, counting, start, probe = _places(state, top)
    scanned, counted, started, probed = (_in_loops(state, place) for place in (scan, counting, start, probe))
    (along,), (number, halving) = outer_names(scan.loops[-1:]), outer_names(probe.loops[-2:])
    ranks, positions = state.arrays[scanned.target.array], state.arrays[probed.target.array]
    room = loop_spans(state, scan.loops[-1])[0].extent

    mask = _mask(scanned, along)
    length, bits = _bisection(probed, ranks.name, number, halving)
    last_rank = _last_rank(counted.value, ranks.name, length)
    is_live = test("less", IndexValue(INT64, index(number)), counted.target)
    is_started = started == Assign(probed.target, where(is_live, _ZERO, unspecified(INT64)))
    extents = [loop_spans(state, loop)[0].extent for loop in probe.loops[-2:]]
    given = {load.array for part in (mask, length) for load in loads_of(part)}
    is_apart = given.isdisjoint((ranks.name, positions.name, counted.target.array))
    is_whole = ranks.shape == positions.shape and ranks.shape[0] in (room, maximum(room, 0))
    if not (is_started and is_apart and is_whole and extents == [room, bits]):
        raise _refusal(top.name)

    expansion = Expansion(state, top)
    expansion.replaced = counting.leaf, top
    if set(users(state, ranks.name)) == {scan, counting, probe}:
        expansion.replaced, expansion.dropped = (scan.loops[-1], *expansion.replaced), {ranks.name}
    filled = Element(INT64, expansion.array("filled", INT64, ()).name, ())
    position: Expression = IndexValue(INT64, index(along))
    is_inside = test("less", position, length)
    if not (bits.is_constant and room.is_constant and room.constant <= 1 << bits.constant):
        highest = apply("subtract", apply("left_shift", _ONE, IndexValue(INT64, bits)), _ONE)
        position = apply("minimum", position, highest)
    more = apply("add", filled, converted(mask, INT64))
    if length is not IndexValue(INT64, room):
        position, more = where(is_inside, position, unspecified(INT64)), where(is_inside, more, filled)

    def line(purpose: str, target: Element, value: Expression, place: Place) -> Line:
        return Line(purpose, Assign(target, value), (place,), place.loops)

    expansion.nests.append(("start", [line("start", filled, _ZERO, counting)]))
    if expansion.outer:
        # This loop ends at once. It tells the analyses that no position outlives an iteration of those around it.
        cleared = with_parts(started.value, {counted.target: filled})
        expansion.nests.append(("clear", [line("clear", started.target, cleared, start)]))
    noted = line("note", Element(INT64, positions.name, (filled,)), position, scan)
    expansion.nests.append(("pass", [noted, line("fill", filled, more, scan)]))
    count = with_parts(counted.value, {last_rank: converted(filled, last_rank.dtype)})
    expansion.nests.append(("count", [line("count", counted.target, count, counting)]))
    return expansion


def starts_positions(state: State, loop: Loop) -> bool:
    """Whether it may be a loop that bisects. This spares `compacted` nearly all loops."""
    match loop.child:
        case Sequence(children=(Leaf() as first, Loop())):
            body = state.statements[first.statement].body
            return isinstance(body, Assign) and any(isinstance(x, Unspecified) for x in body.value.children)
    return False


def _refusal(name: str) -> IllegalSchedule:
    return IllegalSchedule(f"needs the search for the positions where a mask holds, as it was traced, unlike {name}")


def _places(state: State, top: Loop) -> list[Place]:
    """Those of the scan, the count, the start of a position and the probe, which are neighbours in plain loops."""
    own = state.places_under(top)
    first, outer = state.places.index(own[0]), own[0].loops_above(top)
    places = [*state.places[max(first - 2, 0) : first], *own]
    if [len(place.loops) - len(outer) for place in places] != [1, 0, 1, 2] or len(own) != 2:
        raise _refusal(top.name)
    for place in places:
        is_plain = not place.is_marked and all(loop.is_serial and len(loop.dims) == 1 for loop in place.loops)
        if not is_plain or place.loops[: len(outer)] != tuple(outer) or len(state.places_of(place.leaf.statement)) > 1:
            raise _refusal(top.name)
    spans = [loop_spans(state, loop)[0] for loop in (places[0].loops[-1], *places[3].loops[-2:])]
    if not isinstance(places[0].loops[-1].child, Leaf) or any(x.first != ZERO or x.stride != 1 for x in spans):
        raise _refusal(top.name)
    return places


def _in_loops(state: State, place: Place) -> Assign:
    body = substituted(state.statements[place.leaf.statement].body, in_loops(state, place))
    if not isinstance(body, Assign) or state.arrays[body.target.array].overlap is not None:
        raise _refusal(place.leaf.statement)
    return body


def _mask(scan: Assign, along: str) -> Expression:
    """The truth values of which `scan` is the running sum."""
    rank, is_later = scan.target, at_least(index(along), 1)
    earlier = where(is_later, Element(rank.dtype, rank.array, (index(along) - 1,), is_later), constant(0, rank.dtype))
    match scan.value:
        case Apply(_, "add", (before, Apply(_, "cast", (mask,)))) if before is earlier and mask.dtype == BOOL:
            if rank.subscripts == (index(along),) and rank.dtype.kind == "i" and rank.dtype.itemsize >= 4:
                return mask
    raise _refusal(rank.array)


def _bisection(probe: Assign, ranks: str, number: str, halving: str) -> tuple[Expression, Index]:
    """The length of the ranks that `probe` searches for `number`, and how many bits of a position it finds."""
    own = probe.target
    match probe.value:
        case Apply(_, "where", (Apply(_, "less_equal", (rank, IndexValue(_, sought))), further, stays)):
            match further, _subscript(rank, ranks):
                case (
                    Apply(_, "add", (base, Apply(_, "left_shift", (one, IndexValue(_, bit))))),
                    Apply(_, "subtract", (Apply(_, "minimum", (reach, length)), back)),
                ) if base is stays is own and reach is further and one is back is _ONE:
                    is_fixed = variables_of(length).isdisjoint((number, halving))
                    if is_fixed and sought == index(number) and own.subscripts == (sought,):
                        return length, bit + 1 + index(halving)
    raise _refusal(own.array)


def _last_rank(count: Expression, ranks: str, length: Expression) -> Expression:
    """The rank at `length - 1`, where `count` is either that or zero."""
    while isinstance(count, Apply) and count.operation == "where" and count.operands[2] is _ZERO:
        count = count.operands[1]
    atoms: dict[Expression, Index] = {}
    if (at := _subscript(count, ranks)) is None or _linear(at, atoms) != _linear(length, atoms) - 1:
        raise _refusal(ranks)
    return count


def _subscript(load: Expression, array: str) -> Expression | None:
    """Where `load` reads an array of one axis, without the clamp that keeps idle iterations in bounds."""
    match load:
        case Apply(_, "cast", (inner,)) if load.dtype == INT64:
            return _subscript(inner, array)
        case Element(_, name, (at,)) if name == array:
            match at:
                case Apply(_, "cast", (Apply(dtype, "minimum", (Apply(_, "cast", (inner,)), _)),)) if dtype == UINT64:
                    return inner
            return subscript_value(at)
    return None


def _linear(value: Expression, atoms: dict[Expression, Index]) -> Index:
    """A sum of integers in normal form. `atoms` gets a variable for each part that is no sum."""
    match value:
        case IndexValue():
            return value.value
        case Constant():
            return index(int(value.value))
        case Apply(_, "add", (a, b)):
            return _linear(a, atoms) + _linear(b, atoms)
        case Apply(_, "subtract", (a, b)):
            return _linear(a, atoms) - _linear(b, atoms)
    return atoms.setdefault(value, index(f"@atom{len(atoms)}"))
