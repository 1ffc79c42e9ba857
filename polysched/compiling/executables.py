"""From a scheduled state to source: the last rewrites, lowering, and generation."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from polysched.codegen.executable import Executable
from polysched.compiling.contiguous_copy import copier
from polysched.lower.multiply_adds import mark_sums
from polysched.model.state import State
from polysched.passes.accuracy.long_products import widen_free_products
from polysched.passes.accuracy.long_sums import widen_long_sums
from polysched.polyhedra.context import locked
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.codegen.cpu.generate import generate_for_host
    from polysched.codegen.gpu.generate import generate
    from polysched.compiling.instruction_check import trials
    from polysched.lower.cpu.nest import is_native
    from polysched.lower.gpu.lower import lower


@locked
def executable_of(state: State, on_host: bool) -> Executable:
    """The host runs loops of its own, unless the tree asks for what only a GPU has."""
    key = "executable", on_host and is_native(state)
    if key not in state.memo:
        marked = mark_sums(widen_long_sums(widen_free_products(state), has_lanes=key[1]))
        state.memo[key] = generate_for_host(marked, partial(_for_gpu, marked)) if key[1] else _for_gpu(marked)
    executable: Executable = state.memo[key]
    return executable


@locked
def _for_gpu(state: State) -> Executable:
    lowered = lower(state)
    return replace(generate(lowered), trials=trials(lowered), copier=copier)
