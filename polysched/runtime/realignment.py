"""Running a program on arrays of the host that do not lie where its kernels need them.

    records = np.zeros(3, "u1, f4")      records["f1"] lies at bytes 1, 6 and 11, and its stride is no whole element
    np.frombuffer(file, "f4", offset=1)  lies at bytes 1, 5 and 9: it is only shifted

The host's own loops use a shifted array where it lies, and a GPU gets one to the right place as it uploads it. That
leaves the packed arrays, and the simulator: each call then works on copies, and stores what it has written.
"""

import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from polysched.arguments.buffers import Buffer
from polysched.arguments.copies import laid_out
from polysched.errors import ArgumentError

# Their vectors load from any address, and runtime/host/native.py keeps the compiler from peeling a loop to a boundary.
_LOADS_FROM_ANY_ADDRESS = platform.machine() in ("x86_64", "aarch64")


class Move(NamedTuple):
    """An argument, by its slot: its layout as it is `given`, and the one that is `needed`.

    Only the remainders of their addresses count. Arguments of one `storage` overlap, and move together.
    """

    position: int
    given: Buffer
    needed: Buffer
    storage: str
    written: bool

    @property
    def shift(self) -> int:
        return self.needed.address - self.given.address

    @property
    def suits_the_host(self) -> bool:
        """Whether native loops can do without it. The compiler counts on the alignment of complex numbers."""
        is_loadable = _LOADS_FROM_ANY_ADDRESS or self.given.is_aligned
        return is_loadable and not self.given.is_packed and self.given.dtype.kind != "c"


@contextmanager
def on_copies(moves: Sequence[Move], slots: list[Any]) -> Iterator[None]:
    """Meanwhile the slots hold the addresses of copies. The bytes between written elements are left alone."""
    pairs = []
    for storage in dict.fromkeys(move.storage for move in moves):
        group = [move for move in moves if move.storage == storage]
        copies = laid_out([replace(move.needed, address=slots[move.position] + move.shift) for move in group])
        for move, copy in zip(group, copies, strict=True):
            original = replace(move.given, address=slots[move.position]).view()
            copy[...] = original
            slots[move.position] = copy.ctypes.data
            pairs.append((move.written, original, copy))
    yield
    for is_written, original, copy in pairs:
        if is_written:
            original[...] = copy


def in_the_original(name: str, view: Buffer, move: Move) -> Buffer:
    """A view of a packed array's copy, as one of the array itself. Both addresses count from element zero."""
    if not view.size:
        return view
    problem = f"a result is a view of {name} that its packed elements cannot give; pass a copy"
    if view.dtype.itemsize != move.given.dtype.itemsize:
        raise ArgumentError(problem, argument=name)

    # Each element of a stand-in for the copy holds the offset of the element that it would be copied from.
    itemsize, (low, high) = view.dtype.itemsize, replace(move.needed, address=0).bounds
    memory = np.zeros((high - low) // itemsize, np.int64)

    def offsets_at(layout: Buffer) -> Any:
        strides = [stride // itemsize * memory.itemsize for stride in layout.strides]
        return np.ndarray(layout.shape, np.int64, memory, (layout.address - low) // itemsize * memory.itemsize, strides)

    offsets_at(replace(move.needed, address=0))[...] = _offsets(move.given.shape, move.given.strides)
    found = offsets_at(view)
    strides = tuple(int(np.diff(found, axis=axis).flat[0]) if n > 1 else 0 for axis, n in enumerate(view.shape))
    first = int(found.flat[0])
    if not (found == first + _offsets(view.shape, strides)).all():
        raise ArgumentError(problem, argument=name)
    return replace(view, address=first, strides=strides)


def _offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    return sum(along * stride for along, stride in zip(np.indices(shape, sparse=True), strides, strict=True))
