"""The program that copies a result into C's order, for the runtime to run where a GPUArray needs that."""

from typing import Any

from polysched.codegen.executable import Executable
from polysched.frontend.trace import trace
from polysched.polyhedra.context import locked
from polysched.process.imports import lazy_imports
from polysched.runtime.targets import default_device

with lazy_imports():
    from polysched.auto.gpu.choose import choose
    from polysched.codegen.gpu.generate import generate
    from polysched.lower.gpu.lower import lower


@locked
def copier(view: Any) -> Executable:
    """Its extents are symbols, so it also serves other views whose strides are in the same order."""
    extents = frozenset(("view", axis) for axis in range(view.ndim))
    traced = trace(contiguous, (view,), {}, symbolic=extents, specs=False)
    plan = choose(traced.state.on(default_device("cuda")), traced.examples, {})
    return generate(lower(plan.state))


def contiguous(view: Any) -> Any:
    return view.copy("C")
