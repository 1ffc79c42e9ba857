"""The report's rows, in the order of what we most need to know."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import chains, cliffs, contractions, elementwise, loop_nests, memory_bound, models, time_loops
from benchmarks.contest import Contest
from benchmarks.gpu import Gpu
from benchmarks.polybench import PROBLEMS

# One workload for each strategy. The other workloads follow, suite by suite.
FIRST = (
    "bias_gelu", "softmax", "sgemm", "linear_relu", "jacobi2d", "transpose_add", "column_sum", "harris",
    "linear_relu_mma", "edit_distance", "atax", "floyd_by_slices", "convolution", "small_call",
    "histogram", "ema", "viterbi", "lu_numpy", "nbody", "life", "attention",
)  # fmt: skip

# So few elements that the time is the host's.
_SMALL_CALL = elementwise.Workload(elementwise.copy, ((np.float32, (1024,)),))
_MMA = replace(contractions.WORKLOADS["linear_relu"], tensor_cores="mma")

_EVERY = {
    **{
        name: partial(suite.contest, workload)
        for suite in (elementwise, memory_bound, time_loops, contractions, cliffs, chains)
        for name, workload in suite.WORKLOADS.items()
    },
    "small_call": partial(elementwise.contest, _SMALL_CALL),
    "linear_relu_mma": partial(contractions.contest, _MMA),
    **{f"polybench.{name}": partial(loop_nests.contest, problem) for name, problem in PROBLEMS.items()},
    **{f"model.{name}": partial(models.contest, name) for name in models.MODELS},
}

# Each takes the GPU, and whether sizes are to be small.
WORKLOADS: dict[str, Callable[[Gpu, bool], Contest]] = {name: _EVERY[name] for name in (*FIRST, *_EVERY)}
