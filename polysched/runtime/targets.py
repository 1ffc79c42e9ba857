"""Where a module runs, and the device that it is scheduled for."""

import logging
from functools import cache

from polysched.errors import ArgumentError
from polysched.model.device import Device
from polysched.runtime.cuda import devices

TARGETS = ("auto", "cuda", "sim", "cpu")


def check_target(name: str) -> str:
    if not isinstance(name, str) or name not in TARGETS:
        raise ArgumentError(f"there is no target {name!r}; the targets are {', '.join(TARGETS)}", argument="target")
    return name


def resolve_target(name: str) -> str:
    """One of "cuda", "sim" and "cpu". "auto" is "cuda" where there is a GPU, else "cpu", which is logged once."""
    return _choose() if check_target(name) == "auto" else name


def target_of_host(name: str) -> str:
    """The target that goes with a `Host` as the device."""
    if check_target(name) not in ("auto", "cpu"):
        raise ArgumentError(f'a Host is a device for target "cpu", not for {name!r}', argument="device")
    return "cpu"


def default_device(target: str) -> Device:
    """The GPU present, else sm_80. For "sim" and "cpu" it is always sm_80, so they run the same code everywhere."""
    found = devices.probe() if check_target(target) in ("auto", "cuda") else None
    return found if isinstance(found, Device) else Device()


@cache
def _choose() -> str:
    if isinstance(reason := devices.probe(), str):
        logging.getLogger("polysched").warning("polysched: running on the host, because %s", reason)
        return "cpu"
    return "cuda"
