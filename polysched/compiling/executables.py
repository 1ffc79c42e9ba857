"""From a scheduled state to source: the last rewrites, lowering, and generation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from polysched.codegen.executable import Executable
from polysched.compiling.linking import linked
from polysched.frontend.trace import trace
from polysched.lower.multiply_adds import mark_sums
from polysched.model.state import State, memoized
from polysched.passes.accuracy.long_products import widen_free_products
from polysched.passes.accuracy.long_sums import widen_long_sums
from polysched.polyhedra.context import locked
from polysched.process.imports import lazy_imports
from polysched.process.progress import doing
from polysched.runtime.targets import default_device

with lazy_imports():
    from polysched.auto.gpu.choose import choose
    from polysched.codegen.cpu.generate import generate_function, with_headers
    from polysched.codegen.gpu.generate import generate, generate_kernels, with_helpers
    from polysched.compiling.instruction_check import trials
    from polysched.lower.cpu.lower import is_native
    from polysched.lower.cpu.lower import lower as lower_for_host
    from polysched.lower.gpu.lower import lower


@locked
def executable_of(state: State, on_host: bool) -> Executable:
    """The host runs loops of its own, unless the tree asks for what only a GPU has."""
    return _executable(state, on_host and all(map(is_native, state.routines or [state])))


@memoized
def _executable(state: State, on_host: bool) -> Executable:
    with doing("generating the code", state.signature.name):
        return _generated(state, on_host)


def _generated(state: State, on_host: bool) -> Executable:
    parts = state.routines or [state]
    marked = [mark_sums(widen_long_sums(widen_free_products(part), has_lanes=on_host)) for part in parts]
    if not on_host:
        return _for_gpu(state, marked)
    faults: dict[str, int] = {}
    bare = linked(state, [generate_function(lower_for_host(part), faults) for part in marked])
    return replace(with_headers(bare, state.fastmath), for_gpu=partial(_for_gpu, state, marked))


@locked
def _for_gpu(state: State, parts: Sequence[State]) -> Executable:
    lowered, faults = list(map(lower, parts)), dict[str, int]()
    bare = linked(state, [generate_kernels(part, faults) for part in lowered])
    checks = dict.fromkeys(check for part in lowered for check in trials(part))
    return replace(with_helpers(bare), trials=tuple(checks), copier=_copier)


@locked
def _copier(view: Any) -> Executable:
    """The program that copies a result into C's order, for the runtime to run where a GPUArray needs that.

    Its extents are symbols, so it also serves other views whose strides are in the same order.
    """
    extents = frozenset(("view", axis) for axis in range(view.ndim))
    traced = trace(contiguous, (view,), {}, symbolic=extents, specs=False)
    plan = choose(traced.state.on(default_device("cuda")), traced.examples, {})
    return generate(lower(plan.state))


def contiguous(view: Any) -> Any:
    return view.copy("C")
