"""What a GPU can do, as far as a schedule depends on it."""

from dataclasses import dataclass, fields

from polysched.errors import ArgumentError
from polysched.model.instructions import KINDS


@dataclass(frozen=True)
class Device:
    """Capabilities and limits. The defaults are those of compute capability 8.0 (an A100).

    `shared_bytes` is the shared memory that a kernel may declare statically. `tensor_cores` is what `auto` may use
    of them: an instruction of `tensorize`, or "none".
    """

    architecture: int = 80
    multiprocessors: int = 108
    threads_per_block: int = 1024
    block_limits: tuple[int, int, int] = (1024, 1024, 64)
    grid_limits: tuple[int, int, int] = (2**31 - 1, 65535, 65535)
    shared_bytes: int = 48 * 1024
    registers_per_thread: int = 255
    warp_size: int = 32
    tensor_cores: str = "mma"

    def __post_init__(self) -> None:
        if self.tensor_cores not in (*KINDS, "none"):
            message = f"tensor_cores must be one of {', '.join(KINDS)}, none, not {self.tensor_cores!r}"
            raise ArgumentError(message, argument="tensor_cores")
        for field in (field for field in fields(self) if field.name != "tensor_cores"):
            value = getattr(self, field.name)
            triple = isinstance(field.default, tuple)
            numbers = value if triple and isinstance(value, tuple) else (value,)
            if len(numbers) != (3 if triple else 1) or not all(type(n) is int and n > 0 for n in numbers):
                expected = "a tuple of three positive integers" if triple else "a positive integer"
                raise ArgumentError(f"a device's {field.name} must be {expected}, not {value!r}", argument=field.name)
