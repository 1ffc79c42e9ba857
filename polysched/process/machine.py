"""What Linux says of the processor, and of how much of it this process may use."""

import os
import re
from functools import cache
from math import ceil
from pathlib import Path

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


@cache
def features() -> tuple[str, ...]:
    """The processor's instruction sets, such as "avx2"."""
    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    return next((tuple(x.partition(":")[2].split()) for x in lines if x.startswith(("flags", "Features"))), ())


def cache_bytes(folder: Path = _CACHES) -> list[int]:
    """The sizes of a core's caches for data, the nearest first. Some virtual machines report none."""
    sizes = {}
    for one in folder.glob("index*"):
        if _text(one / "type") in ("Data", "Unified") and (size := re.fullmatch(r"([1-9]\d*)K", _text(one / "size"))):
            sizes[_text(one / "level")] = int(size[1]) << 10
    return [sizes[level] for level in sorted(sizes)]


def wanted_threads() -> int | None:
    """As OMP_NUM_THREADS has it. Later numbers of a list are for nested loops."""
    given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(given), 1 << 12) if given.isdecimal() and int(given) else None


def quota_cores(process: Path = Path("/proc/self")) -> int | None:
    """The cores' worth of time that the process's control groups allow it, rounded up. None if they set no limit."""
    shares = []
    for folder in _control_groups(process):
        # Version 2 has both numbers in one file. Without a limit the first is "max", or -1 in version 1.
        words = " ".join(_text(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")).split()
        if len(words) == 2 and all(word.isdecimal() for word in words):
            shares.append(ceil(int(words[0]) / int(words[1])))
    return min(shares, default=None)


def usable_cores() -> int:
    """The threads that a parallel loop gets. runtime/host/threads.cpp comes to the same number."""
    allowed = len(os.sched_getaffinity(0))
    return wanted_threads() or min(allowed, quota_cores() or allowed)


def _control_groups(process: Path) -> list[Path]:
    """The folders of the process's groups and of those above them, as far up as they are mounted."""
    groups = {}
    for line in _text(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(path)
    folders = []
    for line in _text(process / "mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        if group := groups.get(system.partition(" ")[0]):
            root, point = map(Path, mount.split()[3:5])
            below = group.relative_to(root) if group.is_relative_to(root) else Path()
            folders += [point / part for part in (below, *below.parents)]
    return folders


def _text(path: Path) -> str:
    """Empty if this system has no such file."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
