"""The least time that a piece of work can take."""

from dataclasses import dataclass

# An H100's ceilings: a copy's bandwidth, and 132 multiprocessors of 128 float32 lanes at 1.98 GHz.
BYTES_PER_SECOND = 3.0e12
OPERATIONS_PER_SECOND = 33.5e12
# Multiply-adds of bfloat16 on its tensor cores.
HALF_PRODUCTS_PER_SECOND = 399e12


@dataclass(frozen=True)
class Floor:
    """The bytes that must be read or written at least once, and the instructions. A multiply-add is one."""

    bytes: int
    operations: int = 0
    rate: float = OPERATIONS_PER_SECOND

    @property
    def microseconds(self) -> float:
        return 1e6 * max(self.bytes / BYTES_PER_SECOND, self.operations / self.rate)
