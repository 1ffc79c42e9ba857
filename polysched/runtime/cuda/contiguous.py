"""Copies in C's order of the GPUArray results that lie otherwise.

PyCUDA cannot fetch an array that is reversed or broadcast, and its arithmetic refuses one that is strided. It accepts
one in Fortran's order, but `astype`, `reshape` and a sum with another array then mix up its elements.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from polysched.codegen.executable import Executable
from polysched.errors import ArgumentError, DeviceLimit
from polysched.model.arguments.buffers import library_of
from polysched.runtime.plan import Plan
from polysched.runtime.recall import Recall

_copiers: deque[Executable] = deque(maxlen=64)
_plans: Recall[Plan] = Recall()


def in_c_order(result: Any, arguments: Sequence[object], copy: Callable[[Any], Any]) -> Any:
    """A call's result, with a `copy` in place of each such array. An argument that comes back whole stays itself."""
    if type(result) in (tuple, list):
        return type(result)(in_c_order(item, arguments, copy) for item in result)
    if type(result) is dict:
        return {key: in_c_order(item, arguments, copy) for key, item in result.items()}
    if not library_of(result, "pycuda") or result.flags.c_contiguous:
        return result
    return result if any(result is argument for argument in arguments) else copy(result)


def plan_of_copy(view: Any, copier: Callable[[Any], Executable]) -> tuple[Plan, list[Any]]:
    """The plan and its slots. `copier` makes a program, if none of the earlier ones serves."""
    plan, slots = _plans.get([view])
    if plan is None:
        _plans.put([view], plan := _new_plan(view, copier))
    return plan, slots


def _new_plan(view: Any, copier: Callable[[Any], Executable]) -> Plan:
    for program in list(_copiers):
        try:
            return Plan(program, [view])
        except (ArgumentError, DeviceLimit):
            continue
    _copiers.append(program := copier(view))
    return Plan(program, [view])
