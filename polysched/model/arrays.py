"""Arrays: their shape, their layout in memory, and who can see them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from polysched.model.dtypes import ALL_NAMES, DType
from polysched.model.index import ONE, Call, Index, all_of, at_least, factors, index, less, product, total

# The widest access that a thread can make, in bytes. Alignment is tracked up to this.
VECTOR_BYTES = 16

Role = Literal["argument", "result", "temporary"]
Scope = Literal["global", "shared", "warp", "register"]


@dataclass(frozen=True)
class Array:
    """Element `s` lies `sum(s * strides)` elements past element zero. Extents are affine; strides need not be.

    Element zero lies `misalignment` bytes past a multiple of `VECTOR_BYTES`. Arrays with the same `overlap` label may
    share memory in any way; no others do. Results and temporaries are dense, aligned and not initialised.
    """

    name: str
    dtype: DType
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    role: Role = "argument"
    misalignment: int = 0
    overlap: str | None = None
    scope: Scope = "global"

    @property
    def size(self) -> Index:
        return product(self.shape)

    @property
    def bytes(self) -> int:
        """The room that an array of constant shape and positive strides takes, with its padding."""
        last = self.address([extent - 1 for extent in self.shape])
        return (max(last.constant, 0) + 1) * self.dtype.itemsize

    @property
    def memory_order(self) -> list[int]:
        """The axes from the slowest in memory to the fastest. A symbol is taken to be larger than any constant."""
        return sorted(range(len(self.shape)), key=lambda axis: magnitude(self.strides[axis]), reverse=True)

    @property
    def is_half_aligned(self) -> bool:
        """Whether its complex elements are aligned only as their parts are, which is all that NumPy promises."""
        return self.misalignment % self.dtype.itemsize != 0

    @property
    def storage(self) -> str:
        """Accesses can touch the same bytes only if this is the same."""
        return self.name if self.overlap is None else self.overlap

    def contains(self, subscripts: Sequence[Index]) -> Index:
        """The condition that the element lies in the array."""
        ends = zip(subscripts, self.shape, strict=True)
        return all_of(*(test for at, extent in ends for test in (at_least(at, 0), less(at, extent))))

    def address(self, subscripts: Sequence[Index]) -> Index:
        """The distance in elements from element zero. `n*(f // n) + f % n` comes out as `f`."""
        return _simplest(total(s * stride for s, stride in zip(subscripts, self.strides, strict=True)))

    def __str__(self) -> str:
        return f"{self.name}: {ALL_NAMES[self.dtype]}[{', '.join(map(str, self.shape))}]"


def room(buffers: Iterable[Array]) -> int:
    """The bytes that buffers take side by side, each of them aligned."""
    return sum(-(-buffer.bytes // VECTOR_BYTES) * VECTOR_BYTES for buffer in buffers)


def magnitude(stride: Index) -> tuple[int, int]:
    """A key that orders strides by size: how many symbols are multiplied, then by what constant."""
    return max(((len(factors(atom)), abs(n)) for atom, n in stride.terms), default=(0, abs(stride.constant)))


@lru_cache(maxsize=4096)
def _simplest(address: Index) -> Index:
    forms = [address, *(_without(address, call) for call in dict.fromkeys(address.calls()) if call.operator == "mod")]
    shortest = min(forms, key=lambda form: len(list(form.calls())))
    return address if shortest is address else _simplest(shortest)


def _without(address: Index, remainder: Call) -> Index:
    dividend, divisor = remainder.operands
    expanded = dividend - divisor * index(Call("div", remainder.operands))
    return address.rewrite(lambda atom: expanded if atom == remainder else None)


def dense_strides(shape: Sequence[Index], order: Sequence[int] | None = None) -> tuple[Index, ...]:
    """The strides of an array with no gaps. `order` lists the axes from slowest to fastest; the default is C's."""
    strides = [ONE] * len(shape)
    step = ONE
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)
