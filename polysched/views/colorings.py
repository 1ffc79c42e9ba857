"""Number the instances of a sample by their tile, block, thread or time."""

from collections.abc import Iterator
from typing import Literal

from polysched.model.affine import from_function
from polysched.model.index import Call, Index, index
from polysched.model.state import State
from polysched.model.tree import BLOCKS, THREADS, Loop, Place, Sequence
from polysched.views.sample import Dot, Sample

Color = Literal["tile", "block", "thread", "time"]
COLORS: tuple[Color, ...] = ("tile", "block", "thread", "time")

# An axis is padded to this many dimensions, so that statements under different loops compare.
_MOST_DIMS = 4


def numbered(sample: Sample, color: Color) -> dict[Dot, int]:
    """Each instance's group, counting the groups in view from 0. One outside all loops of that kind has none."""
    keys = {place: key(sample.state, place, color) for place in dict.fromkeys(sample.dots.values())}
    values = {}
    for dot, place in sample.dots.items():
        if keys[place] or color == "time":
            known = sample.values(dot)
            values[dot] = tuple(part.evaluate(known) for part in keys[place])
    numbers = {value: n for n, value in enumerate(sorted(set(values.values())))}
    return {dot: numbers[value] for dot, value in values.items()}


def key(state: State, place: Place, color: Color) -> list[Index]:
    """What the instances of one group have in common, slowest first. It is empty if the leaf has no such loop."""
    iterators = state.statements[place.leaf.statement].iterators

    def dims(loop: Loop) -> list[Index]:
        return [from_function(value, iterators) for value in place.values([loop])]

    if color in ("block", "thread"):
        axes = reversed(BLOCKS if color == "block" else THREADS)
        along = [[value for loop in place.loops if loop.binding == axis for value in dims(loop)] for axis in axes]
        # A statement beside a bound loop runs at index 0 of that axis.
        return [value for own in along for value in [index(0)] * (_MOST_DIMS - len(own)) + own] if any(along) else []
    parts, length = [], 0
    for node, position in place.path:
        if isinstance(node, Sequence) and (node.ordered or color == "tile"):
            parts.append(index(position))
        elif isinstance(node, Loop) and color == "time" and not node.binding and not node.vector:
            parts += dims(node)
        elif isinstance(node, Loop) and color == "tile":
            parts += (tiles := [value for value in dims(node) if _counts_tiles(value)])
            length = len(parts) if tiles else length
    return parts if color == "time" else parts[:length]


def _counts_tiles(value: Index) -> bool:
    """Whether a loop is made of whole quotients, as `i // 16` is, and neither `i % 16` nor `i // 4 - 8*(i // 32)`."""
    quotients = all(isinstance(atom, Call) and atom.operator == "div" for atom, _ in value.terms)
    one_sign = len({factor > 0 for _, factor in value.terms}) == 1
    return quotients and one_sign and not any(call.operator == "mod" for call in value.calls())


def offered(state: State, places: list[Place]) -> Iterator[Color]:
    """The colourings that these leaves have."""
    return (color for color in COLORS if color == "time" or any(key(state, place, color) for place in places))
