"""Copies in C's order of the GPUArray results that lie otherwise.

PyCUDA cannot fetch an array that is reversed or broadcast, and its arithmetic refuses one that is strided. It accepts
one in Fortran's order, but `astype`, `reshape` and a sum with another array then mix up its elements.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from polysched.arguments.buffers import library_of
from polysched.codegen.executable import Executable
from polysched.errors import ArgumentError, DeviceLimit
from polysched.runtime.call_cache import CallCache
from polysched.runtime.call_plan import CallPlan

_copiers: deque[Executable] = deque(maxlen=64)
_plans: CallCache[CallPlan] = CallCache()


def needs_copy(result: Any, arguments: Sequence[object]) -> bool:
    """An argument that comes back whole stays itself."""
    if not library_of(result, "pycuda") or result.flags.c_contiguous:
        return False
    return not any(result is argument for argument in arguments)


def plan_of_copy(view: Any, copier: Callable[[Any], Executable]) -> tuple[CallPlan, list[Any]]:
    """The plan and its slots. `copier` makes a program, if none of the earlier ones serves."""
    plan, slots = _plans.get([view])
    if plan is None:
        _plans.put([view], plan := _new_plan(view, copier))
    return plan, slots


def _new_plan(view: Any, copier: Callable[[Any], Executable]) -> CallPlan:
    for program in list(_copiers):
        try:
            return CallPlan(program, [view])
        except (ArgumentError, DeviceLimit):
            continue
    _copiers.append(program := copier(view))
    return CallPlan(program, [view])
