"""NumPy's broadcasting on shapes whose extents may be symbols, and the subscripts that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from polysched.errors import ArgumentError, BroadcastError
from polysched.model.index import ONE, Index, any_of, equal, index, select
from polysched.model.sizes import Broadcastable, Sizes

Shape = tuple[Index, ...]


@dataclass(frozen=True)
class Settled:
    """The extent that different symbols broadcast to. It is known only at the call."""

    symbols: tuple[str, ...]

    def at(self, **sizes: int) -> int:
        """The extent for these values of the symbols. Raises `BroadcastError` if they do not broadcast."""
        (extent,) = broadcast_shapes(*((sizes[symbol],) for symbol in self.symbols))
        assert isinstance(extent, int)
        return extent

    def __repr__(self) -> str:
        return f"broadcast({', '.join(self.symbols)})"


Extent = int | str | Settled


def broadcast_shapes(*shapes: Sequence[Extent] | int) -> tuple[Extent, ...]:
    """The shape that `shapes` broadcast to. An extent is an integer or the name of a symbol.

    >>> broadcast_shapes((3, 1), ("n",))
    (3, 'n')
    >>> broadcast_shapes(("n", 0), (5, 1))
    (5, 0)
    >>> broadcast_shapes(("n",), ("m",))
    (broadcast(m, n),)

    A symbol against a constant may still be 1 at the call. Two symbols do not give their maximum: 0 against 1 is 0.
    """
    checked = [_checked(shape) for shape in shapes]
    result: list[Extent] = []
    for axis in range(-max(map(len, checked), default=0), 0):
        present = [shape for shape in checked if len(shape) >= -axis and shape[axis] != 1]
        fixed = [shape for shape in present if isinstance(shape[axis], int)]
        for shape in fixed:
            if shape[axis] != fixed[0][axis]:
                raise BroadcastError(fixed[0], shape, axis)
        symbols = sorted({symbol for shape in present for symbol in _symbols(shape[axis])})
        if fixed or not symbols:
            result.append(fixed[0][axis] if fixed else 1)
        else:
            result.append(symbols[0] if len(symbols) == 1 else Settled(tuple(symbols)))
    return tuple(result)


def _symbols(extent: Extent) -> tuple[str, ...]:
    return extent.symbols if isinstance(extent, Settled) else (extent,) if isinstance(extent, str) else ()


def _checked(shape: Sequence[Extent] | int) -> tuple[Extent, ...]:
    extents = tuple(shape) if isinstance(shape, Sequence) and not isinstance(shape, str) else (shape,)
    for extent in extents:
        if not isinstance(extent, str | Settled) and not (isinstance(extent, Integral) and int(extent) >= 0):
            raise ArgumentError(f"shape {shape!r} has the extent {extent!r}: expected a name, or an integer from 0 up")
    return tuple(extent if isinstance(extent, str | Settled) else int(extent) for extent in extents)


def broadcast(left: Shape, right: Shape, sizes: Sizes, taken: frozenset[str] = frozenset()) -> tuple[Shape, Sizes]:
    """The same rules on a program's shapes. `sizes` gains what is left to settle at the call, under no `taken` name."""
    result = []
    for axis in range(-max(len(left), len(right)), 0):
        a, b = (shape[axis] if len(shape) >= -axis else ONE for shape in (left, right))
        if a == b or ONE in (a, b):
            result.append(b if a == ONE else a)
            continue
        if a.is_constant and b.is_constant:
            raise BroadcastError(plain(left), plain(right), axis)
        fits = any_of(equal(a, b), equal(a, 1), equal(b, 1))
        sizes = sizes.require(Broadcastable(fits, "broadcasting", left, right, axis))
        if a.is_constant or b.is_constant:
            result.append(a if a.is_constant else b)
        else:
            sizes, extent = _settle(a, b, sizes, taken)
            result.append(extent)
    return tuple(result), sizes


def _settle(a: Index, b: Index, sizes: Sizes, taken: frozenset[str]) -> tuple[Sizes, Index]:
    """One derived size for each set of extents that meet, in whatever order and however often they do."""
    first, *others = sorted({*_members(a, sizes), *_members(b, sizes)}, key=str)
    value = first
    for extent in others:
        value = select(equal(extent, 1), value, extent)
    return sizes.extent(value, "_".join(sorted(value.variables)), taken)


def _members(extent: Index, sizes: Sizes) -> list[Index]:
    """The extents that `extent` was settled from: the inverse of `_settle`."""
    members = []
    value = next((definition for name, definition in sizes.derived if index(name) == extent), extent)
    while (atom := value.atom) is not None and not isinstance(atom, str) and atom.operator == "select":
        condition, value, member = atom.operands
        if condition != equal(member, 1):
            return [extent]
        members.append(member)
    return [*members, value] if members else [extent]


def plain(shape: Shape) -> tuple[int | str, ...]:
    """A shape as users write it."""
    return tuple(extent.constant if extent.is_constant else str(extent) for extent in shape)
