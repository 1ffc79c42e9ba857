"""`torch.compile(model, backend="polysched")`: ATen graphs become NumPy functions, which `polysched.jit` compiles."""

from polysched.interop.pytorch.compiler import Backend
from polysched.interop.pytorch.reports import Graph, Left

# What the name "polysched" stands for.
backend = Backend()

__all__ = ["Backend", "Graph", "Left", "backend"]
