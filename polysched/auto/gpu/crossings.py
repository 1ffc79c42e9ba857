"""Find the operands of an elementwise nest that disagree with its widest store about the fast axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.spans import in_loops, outer_names
from polysched.auto.gpu.streams import is_guarded, unwrapped
from polysched.auto.nests import Nest, extent_of
from polysched.model.index import ONE, ZERO, Index
from polysched.model.state import State

# An axis up to this long, such as the channels of a pixel, stays inside a thread.
SHORT = 8


@dataclass(frozen=True)
class Axis:
    """Loops that every access runs through as it would through one. `moves` lists the accesses in a fixed order.

    The arrays with `seams` jump somewhere along the axis, so that a tile of them is no box.
    """

    loops: tuple[str, ...]
    extent: Index
    moves: tuple[AccessPattern, ...]
    seams: frozenset[str]

    def is_within(self, length: int) -> bool:
        return self.extent.is_constant and self.extent.constant <= length


@dataclass(frozen=True)
class Crossing:
    """The nest's `axes`, of which the last is the fast one. `arrays` are contiguous `across` another instead.

    With no axis `across`, they hold a few interleaved streams, as in `x[:, 0] + x[:, 1]`.
    The `others` are contiguous along yet another axis.
    """

    axes: tuple[Axis, ...]
    across: Axis | None
    arrays: tuple[str, ...]
    others: tuple[str, ...] = ()


def crossing(state: State, nest: Nest) -> Crossing | None:
    """The disagreement that concerns the most bytes, if there is any."""
    if not (axes := _axes(state, nest)):
        return None
    *outer, fast = axes
    reads, writes = ({m.array.name for m in fast.moves if m.access.writes == way} for way in (False, True))
    movable = [
        n
        for n, pattern in enumerate(fast.moves)
        if pattern.array.overlap is None
        and not (pattern.array.role == "temporary" and pattern.array.name in reads & writes)
    ]
    found = []
    for axis in reversed(outer):
        turned = [fast.moves[n] for n in movable if axis.moves[n].is_contiguous and _is_turned(state, fast, n)]
        if sizes := {pattern.array.name: pattern.array.dtype.itemsize for pattern in turned}:
            found.append((sum(sizes.values()), Crossing(axes, axis, tuple(sizes))))
    if found:
        best = max(found, key=lambda pair: pair[0])[1]
        others = (name for _, other in found for name in other.arrays if name not in best.arrays)
        return replace(best, others=tuple(dict.fromkeys(others)))
    interleaved = _interleaved([fast.moves[n] for n in movable])
    return Crossing(axes, None, interleaved) if interleaved and not fast.is_within(SHORT) else None


def _axes(state: State, nest: Nest) -> tuple[Axis, ...]:
    axes: list[Axis] = []
    for name in nest.spatial:
        loop = state.loop(name)
        moves = tuple(unwrapped(pattern, loop) for pattern in access_patterns(state, loop))
        seams = frozenset(pattern.array.name for pattern in access_patterns(state, loop) if pattern.slope is None)
        axis = Axis((name,), extent_of(state, [name]), moves, seams)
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
    return not (outer.seams or inner.seams) and all(
        b.slope is not None and a.slope == b.slope * inner.extent and not is_guarded(b)
        for a, b in zip(outer.moves, inner.moves, strict=True)
    )


def _is_turned(state: State, fast: Axis, number: int) -> bool:
    """A short axis is no fast axis for one of several stacked arrays either, nor for a sliding window."""
    pattern = fast.moves[number]
    if pattern.slope == ZERO and fast.is_within(SHORT) and pattern.access.element:
        guard = pattern.access.element.guard.substitute(in_loops(state.places_of(pattern.statement)[0], state))
        return outer_names([state.loop(fast.loops[-1])])[-1] in guard.variables
    return pattern.slope not in (None, ZERO) and (not pattern.is_contiguous or fast.is_within(SHORT))


def _interleaved(moves: Sequence[AccessPattern]) -> tuple[str, ...]:
    """The arrays whose accesses step over a few elements, and between them touch them all."""
    offsets: dict[tuple[str, Index, int], set[int]] = {}
    for m in moves:
        if m.address is not None and m.slope is not None and m.slope.is_constant and 1 < m.slope.constant <= SHORT:
            key = m.array.name, m.address - m.address.constant, m.slope.constant
            offsets.setdefault(key, set()).add(m.address.constant)
    full = (name for (name, _, step), found in offsets.items() if len(found) == step == max(found) - min(found) + 1)
    return tuple(dict.fromkeys(full))
