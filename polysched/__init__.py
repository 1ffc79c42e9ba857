"""polysched: a polyhedral scheduling toolkit that turns NumPy functions and loop nests into CUDA kernels."""

from polysched.errors import (
    ArgumentError,
    BroadcastError,
    BudgetExceeded,
    DataError,
    DeviceLimit,
    Error,
    IllegalSchedule,
    InternalError,
    SimulationError,
    ToolError,
    Unsupported,
)
from polysched.process.imports import export_lazily, lazy_imports

with lazy_imports():
    from polysched.analysis.broadcasting import broadcast_shapes
    from polysched.explorer import explore
    from polysched.isl_tree.cursor import Cursor
    from polysched.jitted.function import jit
    from polysched.model.device import Device
    from polysched.model.host import Host
    from polysched.module import Module
    from polysched.passes.step import Step
    from polysched.program import Program, trace
    from polysched.runtime.cuda.context_state import synchronize
    from polysched.runtime.memory import release_memory
    from polysched.schedule import Schedule
    from polysched.tuning.tune import tune

__all__ = [
    "ArgumentError", "BroadcastError", "BudgetExceeded", "Cursor", "DataError", "Device", "DeviceLimit", "Error",
    "Host", "IllegalSchedule", "InternalError", "Module", "Program", "Schedule", "SimulationError", "Step", "ToolError",
    "Unsupported", "broadcast_shapes", "explore", "jit", "release_memory", "synchronize", "trace", "tune",
]  # fmt: skip

export_lazily(globals())
