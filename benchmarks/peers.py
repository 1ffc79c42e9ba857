"""The workloads as a user of PyTorch or JAX would write them, with each library's own GELU, softmax and layer norm."""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks import array_programs
from benchmarks.contest import Contender, Entrant
from benchmarks.turns import turn_on_gpu

NAMES = ("torch", "torch.compile", "JAX")
# PyTorch's own kernels for attention: the back ends of `scaled_dot_product_attention`, and one for variants.
SDPA = {"SDPA flash": "FLASH_ATTENTION", "SDPA cuDNN": "CUDNN_ATTENTION", "SDPA efficient": "EFFICIENT_ATTENTION"}
FLEX = "flex_attention"
# Those beyond `NAMES` have no column of their own in the report.
EVERY = (*NAMES, *SDPA, FLEX)
# These use only operators, slices and methods that all three libraries spell alike.
_PORTABLE = {
    name: getattr(array_programs, name)
    for name in ("transpose_add", "column_sum", "squared_distance", "atax", "harris")
}


def entrants(function: str, inputs: Sequence[np.ndarray]) -> dict[str, Entrant]:
    return {
        "torch": partial(_in_torch, function, inputs, compiled=False),
        "torch.compile": partial(_in_torch, function, inputs, compiled=True),
        "JAX": partial(_in_jax, function, inputs),
    }


@cache
def torch_on_gpu() -> Any:
    """The package, or None unless it is installed and sees the GPU."""
    if not find_spec("torch") or not (torch := import_module("torch")).cuda.is_available():
        return None
    torch.backends.cudnn.allow_tf32 = False  # Or float32 convolutions run in TF32.
    torch.backends.cudnn.benchmark = True
    # Inductor picks its kernels by timing them, and must not be disturbed any more than we are.
    benchmarker = import_module("torch._inductor.runtime.benchmarking").benchmarker
    benchmarker.benchmark_gpu = turn_on_gpu()(benchmarker.benchmark_gpu)
    return torch


def inductor(function: Callable[..., Any]) -> Any:
    """With CUDA graphs each call would first copy its inputs, which costs as much as these kernels do."""
    return torch_on_gpu().compile(function, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True)


@cache
def jax_on_gpu() -> Any:
    """The package, or None unless it is installed and sees the GPU."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX takes most of the GPU's memory.
    if not find_spec("jax") or (jax := import_module("jax")).default_backend() != "gpu":
        return None
    jax.config.update("jax_default_matmul_precision", "highest")  # Or float32 products run in TF32.
    return jax


def _in_torch(function: str, inputs: Sequence[np.ndarray], compiled: bool) -> Contender | None:
    if not (torch := torch_on_gpu()):
        return None
    eager = {
        "product": torch.matmul,
        "min_plus": lambda a, b: (a[:, :, None] + b[None]).amin(1),
        "linear_relu": lambda x, w, bias: torch.relu(torch.nn.functional.linear(x, w, bias)),
        "convolution": lambda x, w: torch.nn.functional.conv2d(x, w, padding=1),
        "copy": lambda x: x + 1,
        "bias_gelu": lambda x, bias: torch.nn.functional.gelu(x + bias, approximate="tanh"),
        "dequantize": lambda codes, scale: codes * scale,  # Promotes to float16 in the one kernel.
        "nchw_to_nhwc": lambda x: x.permute(0, 2, 3, 1).contiguous(),
        "softmax": lambda x: torch.softmax(x, -1),
        "layer_norm": lambda x, gain, bias: torch.nn.functional.layer_norm(x, gain.shape, gain, bias),
        **_PORTABLE,
    }[function]

    # PyTorch and NumPy exchange bfloat16 only as its bits.
    def upload(x: np.ndarray) -> Any:
        halved = x.dtype == ml_dtypes.bfloat16
        return (torch.from_numpy(x.view(np.int16)).view(torch.bfloat16) if halved else torch.from_numpy(x)).cuda()

    def fetch(y: Any) -> Any:
        halved = y.dtype == torch.bfloat16
        return y.cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16) if halved else y.cpu().numpy()

    tensors, run = list(map(upload, inputs)), inductor(eager) if compiled else eager
    return Contender(lambda: run(*tensors), fetch, takes_own_turns=compiled)


def _in_jax(function: str, inputs: Sequence[np.ndarray]) -> Contender | None:
    if not (jax := jax_on_gpu()):
        return None
    compiled = jax.jit(
        {
            "product": jax.numpy.matmul,
            "min_plus": lambda a, b: (a[:, :, None] + b[None]).min(1),
            "linear_relu": lambda x, w, bias: jax.nn.relu(x @ w.T + bias),
            "convolution": lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"),
            "copy": lambda x: x + 1,
            "bias_gelu": lambda x, bias: jax.nn.gelu(x + bias, approximate=True),
            "dequantize": lambda codes, scale: codes.astype(scale.dtype) * scale,
            "nchw_to_nhwc": lambda x: x.transpose(0, 2, 3, 1),
            "softmax": jax.nn.softmax,
            "layer_norm": lambda x, gain, bias: jax.nn.standardize(x) * gain + bias,
            **_PORTABLE,
        }[function]
    )
    arrays = [jax.device_put(x) for x in inputs]
    return Contender(lambda: compiled(*arrays), np.asarray, jax.block_until_ready)
