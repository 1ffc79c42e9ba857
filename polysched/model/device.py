"""What a GPU can do and how fast, as far as a schedule depends on it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

from polysched.errors import ArgumentError
from polysched.model.instructions import KINDS

# Stands for the figure of a usual card with the same architecture and as many multiprocessors.
USUAL = 0
# Stands for the fastest instruction for halves that the architecture has.
FASTEST = "fastest"


class _Card(NamedTuple):
    """The figures of a `Device`, for a card with so many `multiprocessors`."""

    multiprocessors: int
    bytes_per_second: int
    cache_bytes: int
    hertz: int
    lanes: int
    double_lanes: int
    tensor_products: int
    resident_threads: int
    resident_registers: int
    resident_shared_bytes: int
    launch_nanoseconds: int = 2500
    graph_launch_nanoseconds: int = 1100


_G, _M, _KIB, _MIB = 10**9, 10**6, 1 << 10, 1 << 20
# From NVIDIA's data sheets. A later architecture that is not here takes after the one before it.
_CARDS = {
    70: _Card(80, 900 * _G, 6 * _MIB, 1530 * _M, 64, 32, 512, 2048, 1 << 16, 96 * _KIB),  # V100
    75: _Card(40, 320 * _G, 4 * _MIB, 1590 * _M, 64, 2, 512, 1024, 1 << 16, 64 * _KIB),  # T4
    80: _Card(108, 2039 * _G, 40 * _MIB, 1410 * _M, 64, 32, 1024, 2048, 1 << 16, 164 * _KIB),  # A100
    86: _Card(82, 936 * _G, 6 * _MIB, 1695 * _M, 128, 2, 256, 1536, 1 << 16, 100 * _KIB),  # RTX 3090
    89: _Card(128, 1008 * _G, 72 * _MIB, 2520 * _M, 128, 2, 256, 1536, 1 << 16, 100 * _KIB),  # RTX 4090
    90: _Card(132, 3352 * _G, 50 * _MIB, 1980 * _M, 128, 64, 2048, 2048, 1 << 16, 228 * _KIB),  # H100
    120: _Card(170, 1792 * _G, 96 * _MIB, 2410 * _M, 128, 2, 256, 1536, 1 << 16, 100 * _KIB),  # RTX 5090
}
# The fields that say how fast a device is. The others are its limits.
FIGURES = _Card._fields[1:]


@dataclass(frozen=True, repr=False)
class Device:
    """Limits, and the figures that estimates go by. The defaults are those of compute capability 8.0 (an A100).

    `shared_bytes` is the shared memory that a kernel may declare statically. `tensor_cores` is what `auto` may use
    of them: an instruction of `tensorize`, or "none". It defaults to "wgmma" on sm_90, and to "mma" elsewhere.

    A figure that is left out is that of a usual card of the architecture. `bytes_per_second` is the peak of global
    memory, and `cache_bytes` the size of the second cache. In each cycle a multiprocessor does `lanes` multiply-adds of
    float32, `double_lanes` of float64, or `tensor_products` of halves. The `resident_` figures are what it holds.
    """

    architecture: int = 80
    multiprocessors: int = 108
    threads_per_block: int = 1024
    block_limits: tuple[int, int, int] = (1024, 1024, 64)
    grid_limits: tuple[int, int, int] = (2**31 - 1, 65535, 65535)
    shared_bytes: int = 48 * 1024
    registers_per_thread: int = 255
    warp_size: int = 32
    tensor_cores: str = FASTEST

    bytes_per_second: int = USUAL
    cache_bytes: int = USUAL
    hertz: int = USUAL
    lanes: int = USUAL
    double_lanes: int = USUAL
    tensor_products: int = USUAL
    resident_threads: int = USUAL
    resident_registers: int = USUAL
    resident_shared_bytes: int = USUAL
    launch_nanoseconds: int = USUAL
    graph_launch_nanoseconds: int = USUAL

    def __post_init__(self) -> None:
        if self.tensor_cores == FASTEST:
            object.__setattr__(self, "tensor_cores", "wgmma" if self.architecture == 90 else "mma")
        if self.tensor_cores not in (*KINDS, "none"):
            message = f"tensor_cores must be one of {', '.join(KINDS)}, none, not {self.tensor_cores!r}"
            raise ArgumentError(message, argument="tensor_cores")
        for field in (field for field in fields(self) if field.name != "tensor_cores"):
            value = getattr(self, field.name)
            if field.name in FIGURES and type(value) is int and value == USUAL:
                object.__setattr__(self, field.name, self._usual(field.name))
                continue
            triple = isinstance(field.default, tuple)
            numbers = value if triple and isinstance(value, tuple) else (value,)
            if len(numbers) != (3 if triple else 1) or not all(type(n) is int and n > 0 for n in numbers):
                expected = "a tuple of three positive integers" if triple else "a positive integer"
                raise ArgumentError(f"a device's {field.name} must be {expected}, not {value!r}", argument=field.name)

    def _usual(self, figure: str) -> int:
        card = _CARDS[max((known for known in _CARDS if known <= self.architecture), default=min(_CARDS))]
        value: int = getattr(card, figure)
        grows_with_the_card = figure in ("bytes_per_second", "cache_bytes")
        return value * self.multiprocessors // card.multiprocessors if grows_with_the_card else value

    def limits(self) -> dict[str, Any]:
        """The fields that are no figures. They tell one kind of card from another."""
        return {name: value for name, value in asdict(self).items() if name not in FIGURES}

    def unusual_figures(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in FIGURES if getattr(self, name) != self._usual(name)}

    def __repr__(self) -> str:
        stated = self.limits() | self.unusual_figures()
        return f"Device({', '.join(f'{name}={value!r}' for name, value in stated.items())})"
