"""What a processor has, as far as a schedule for the host depends on it."""

from __future__ import annotations

import os
import platform
from dataclasses import asdict, dataclass
from functools import cache

from polysched.errors import ArgumentError
from polysched.process import machine


@dataclass(frozen=True)
class Host:
    """A processor. The defaults are those of a server with AVX-512. `Host.present()` is this machine's.

    A core has so many vector `registers`, of `vector_bytes` each: 16 of 32 bytes with AVX2, and 32 of 16 on Arm. The
    first two caches are a core's own, and all `cores` share the last. Steps for any host are right on any other.
    """

    vector_bytes: int = 64
    registers: int = 32
    first_cache_bytes: int = 32 << 10
    core_cache_bytes: int = 1 << 20
    last_cache_bytes: int = 32 << 20
    cores: int = 2

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if type(value) is not int or value < 1:
                raise ArgumentError(f"a host's {name} must be a positive integer, not {value!r}", argument=name)
        if self.vector_bytes not in (16, 32, 64):
            message = f"a host's vector_bytes must be 16, 32 or 64, not {self.vector_bytes}"
            raise ArgumentError(message, argument="vector_bytes")
        if self.registers < 8:
            raise ArgumentError(f"a host needs 8 registers or more, not {self.registers}", argument="registers")

    @staticmethod
    def present() -> Host:
        """It has all of the machine's cores, so that a schedule does not depend on how many a process may use."""
        return _present()

    def lanes(self, itemsize: int) -> int:
        return max(self.vector_bytes // itemsize, 1)


@cache
def _present() -> Host:
    features = machine.features()
    if "avx512f" in features:
        vectors = 64, 32
    elif "avx" in features:
        vectors = 32, 16
    else:
        vectors = 16, 16 if platform.machine() == "x86_64" else 32
    usual = Host()
    caches = machine.cache_bytes()
    if len(caches) < 2:
        caches = [usual.first_cache_bytes, usual.core_cache_bytes, usual.last_cache_bytes]
    return Host(*vectors, caches[0], caches[1], caches[-1], os.cpu_count() or 1)
