"""How the operands of an elementwise nest lie in memory: which go in whole vectors, and which are transposed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.alignment import is_aligned
from polysched.analysis.progressions import Lane, lane_invariant, progression
from polysched.analysis.spans import in_loops, outer_names
from polysched.auto.nests import Nest
from polysched.cost.workload import extent_of
from polysched.model.index import ONE, TRUE, ZERO, Atom, Index, index
from polysched.model.state import State
from polysched.model.tree import Loop

# An axis up to this long, such as the channels of a pixel, stays inside a thread.
SHORT = 8


@dataclass(frozen=True)
class Axis:
    """Loops that every access runs through as it would through one. `patterns` lists the accesses in a fixed order.

    The `discontinuous` arrays jump somewhere along the axis, so that a tile of them is no box.
    """

    loops: tuple[str, ...]
    extent: Index
    patterns: tuple[AccessPattern, ...]
    discontinuous: frozenset[str]

    def is_within(self, length: int) -> bool:
        return self.extent.is_constant and self.extent.constant <= length


@dataclass(frozen=True)
class Transposition:
    """The nest's `axes`, of which the last is the fast one. `arrays` are contiguous `across` another instead.

    With no axis `across`, they hold a few interleaved streams, as in `x[:, 0] + x[:, 1]`.
    The `others` are contiguous along yet another axis.
    """

    axes: tuple[Axis, ...]
    across: Axis | None
    arrays: tuple[str, ...]
    others: tuple[str, ...] = ()


def transposition(state: State, nest: Nest) -> Transposition | None:
    """The disagreement that concerns the most bytes, if there is any."""
    if not (axes := _axes(state, nest)):
        return None
    *outer, fast = axes
    reads, writes = ({m.array.name for m in fast.patterns if m.access.writes == way} for way in (False, True))
    private = {name for name in reads & writes if state.arrays[name].role == "temporary"}
    movable = [n for n, m in enumerate(fast.patterns) if m.array.overlap is None and m.array.name not in private]
    found = []
    for axis in reversed(outer):
        contiguous = (n for n in movable if axis.patterns[n].is_contiguous)
        transposed = [fast.patterns[n] for n in contiguous if _is_transposed(state, fast, n)]
        if sizes := {pattern.array.name: pattern.array.dtype.itemsize for pattern in transposed}:
            found.append((sum(sizes.values()), Transposition(axes, axis, tuple(sizes))))
    if found:
        best = max(found, key=lambda pair: pair[0])[1]
        others = (name for _, other in found for name in other.arrays if name not in best.arrays)
        return replace(best, others=tuple(dict.fromkeys(others)))
    interleaved = _interleaved([fast.patterns[n] for n in movable])
    return Transposition(axes, None, interleaved) if interleaved and not fast.is_within(SHORT) else None


def _axes(state: State, nest: Nest) -> tuple[Axis, ...]:
    axes: list[Axis] = []
    for name in nest.spatial:
        loop = state.loop(name)
        patterns = access_patterns(state, loop)
        jumping = frozenset(pattern.array.name for pattern in patterns if pattern.slope is None)
        axis = Axis((name,), extent_of(state, [name]), tuple(unwrapped(pattern, loop) for pattern in patterns), jumping)
        if axis.extent == ZERO:
            return ()
        if axis.extent == ONE:
            continue
        if axes and _continues(axes[-1], axis):
            outer = axes.pop()
            axis = replace(axis, loops=(*outer.loops, name), extent=outer.extent * axis.extent)
        axes.append(axis)
    return tuple(axes)


def _continues(outer: Axis, inner: Axis) -> bool:
    return not (outer.discontinuous or inner.discontinuous) and all(
        b.slope is not None and a.slope == b.slope * inner.extent and not is_guarded(b)
        for a, b in zip(outer.patterns, inner.patterns, strict=True)
    )


def _is_transposed(state: State, fast: Axis, number: int) -> bool:
    """A short axis is no fast axis for one of several stacked arrays either, nor for a sliding window."""
    pattern = fast.patterns[number]
    if pattern.slope == ZERO and fast.is_within(SHORT) and pattern.access.element:
        guard = pattern.access.element.guard.substitute(in_loops(state, state.places_of(pattern.statement)[0]))
        return outer_names([state.loop(fast.loops[-1])])[-1] in guard.variables
    return pattern.slope not in (None, ZERO) and (not pattern.is_contiguous or fast.is_within(SHORT))


def _interleaved(patterns: Sequence[AccessPattern]) -> tuple[str, ...]:
    """The arrays whose accesses step over a few elements, and between them touch them all."""
    offsets: dict[tuple[str, Index, int], set[int]] = {}
    for pattern in patterns:
        address, slope = pattern.address, pattern.slope
        if address is not None and slope is not None and slope.is_constant and 1 < slope.constant <= SHORT:
            key = pattern.array.name, address - address.constant, slope.constant
            offsets.setdefault(key, set()).add(address.constant)
    full = (name for (name, _, step), found in offsets.items() if len(found) == step == max(found) - min(found) + 1)
    return tuple(dict.fromkeys(full))


def is_guarded(pattern: AccessPattern) -> bool:
    return pattern.access.element is not None and pattern.access.element.guard != TRUE


def unwrapped(pattern: AccessPattern, loop: Loop) -> AccessPattern:
    """`pattern` with the slope that it has between the ends of a roll, or away from the edges of a padding."""
    if pattern.slope is not None or pattern.address is None:
        return pattern
    variable = outer_names([loop])[-1]

    def change(atom: Atom) -> Index | None:
        if isinstance(atom, str) or atom.operator not in ("mod", "select") or variable not in index(atom).variables:
            return None
        if atom.operator == "mod":
            return atom.operands[0]
        return max(atom.operands[1:], key=lambda side: (side.slope(variable) == ONE, variable in side.variables))

    return replace(pattern, slope=pattern.address.rewrite(change).slope(variable))


def moves_whole(state: State, loop: Loop, pattern: AccessPattern, width: int, first: Index | int = 0) -> bool:
    """Whether the access goes in aligned vectors, if the loop is cut into pieces of `width` from `first` on."""
    if pattern.address is None:
        return False
    lane = Lane("@lane", width, True, loop.name)
    ranges = state.sizes.ranges.between(lane.variable, 0, width - 1)
    position = index("@vector") * width + index(lane.variable) + first
    address = ranges.simplify(pattern.address.substitute({outer_names([loop])[-1]: position}))
    if (run := progression(lane_invariant(address, lane, ranges), lane)) is None or abs(run.step) != 1:
        return False
    return is_aligned(pattern.array, run.first + (run.step < 0), ranges, width)
