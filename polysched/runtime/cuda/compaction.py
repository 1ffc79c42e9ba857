"""Contiguous copies of the GPUArray results that are not contiguous.

PyCUDA's arithmetic refuses any other array, and it cannot even fetch one that is reversed or broadcast. The copy is a
program like any other, with symbols for its extents.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from polysched.codegen.executable import Executable
from polysched.codegen.generate import generate
from polysched.errors import ArgumentError
from polysched.frontend.trace import trace
from polysched.model.buffers import library_of
from polysched.passes.apply import apply
from polysched.passes.lower.program import lower
from polysched.passes.step import Step
from polysched.polyhedra.context import locked
from polysched.runtime.plan import Plan
from polysched.runtime.recall import Recall
from polysched.runtime.targets import default_device

Runner = Callable[[Plan, Sequence[object], list[Any]], Any]

_programs: deque[Executable] = deque(maxlen=64)
_plans: Recall[Plan] = Recall()


def compacted(result: Any, arguments: Sequence[object], run: Runner) -> Any:
    """A call's result, with each such array replaced. An argument that comes back whole stays itself."""
    if type(result) in (tuple, list):
        return type(result)(compacted(item, arguments, run) for item in result)
    if type(result) is dict:
        return {key: compacted(item, arguments, run) for key, item in result.items()}
    if not library_of(result, "pycuda") or result.flags.forc or any(result is argument for argument in arguments):
        return result
    plan, slots = _plans.get([result])
    if plan is None:
        _plans.put([result], plan := _plan_for(result))
    return run(plan, [result], slots)


def contiguous(view: Any) -> Any:
    return view.copy("C")


@locked
def _plan_for(view: Any) -> Plan:
    for program in _programs:
        try:
            return Plan(program, [view])
        except ArgumentError:
            continue
    extents = frozenset(("view", axis) for axis in range(view.ndim))
    state = trace(contiguous, (view,), {}, symbolic=extents, specs=False).state.on(default_device("cuda"))
    if len(state.loops) > 1:
        state = apply(state, Step("flatten", *state.loops))
    state = apply(state, Step("map_elementwise", block=1024, thread=256, step=1))
    _programs.append(generate(lower(state)))
    return Plan(_programs[-1], [view])
