"""The elementwise workloads as a user of PyTorch or JAX would write them, with each library's own fused GELU."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

NAMES = ("torch", "torch.compile", "JAX")


@dataclass(frozen=True)
class Contender:
    """A workload that is ready to run on arrays already on the GPU. `fetch` turns its result into a NumPy array."""

    name: str
    call: Callable[[], Any]
    fetch: Callable[[Any], np.ndarray]
    wait: Callable[[Any], object] = lambda _: None


def contenders(function: str, inputs: Sequence[np.ndarray]) -> Iterator[Contender]:
    """One for each peer that is installed and sees the GPU."""
    if find_spec("torch"):
        yield from _in_torch(function, inputs)
    if find_spec("jax"):
        yield from _in_jax(function, inputs)


def _in_torch(function: str, inputs: Sequence[np.ndarray]) -> Iterator[Contender]:
    import torch

    if not torch.cuda.is_available():
        return
    eager = {
        "copy": lambda x: x + 1,
        "bias_gelu": lambda x, bias: torch.nn.functional.gelu(x + bias, approximate="tanh"),
        "dequantize": lambda codes, scale: codes * scale,  # Promotes to float16 in the one kernel.
    }[function]
    tensors = [torch.from_numpy(x).cuda() for x in inputs]
    yield Contender("torch", lambda: eager(*tensors), lambda y: y.cpu().numpy())
    torch.compiler.reset()
    # With CUDA graphs each call would first copy its inputs, which costs as much as these kernels do.
    compiled = torch.compile(eager, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True)
    yield Contender("torch.compile", lambda: compiled(*tensors), lambda y: y.cpu().numpy())


def _in_jax(function: str, inputs: Sequence[np.ndarray]) -> Iterator[Contender]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX takes most of the GPU's memory.
    import jax

    if jax.default_backend() != "gpu":
        return
    compiled = jax.jit(
        {
            "copy": lambda x: x + 1,
            "bias_gelu": lambda x, bias: jax.nn.gelu(x + bias, approximate=True),
            "dequantize": lambda codes, scale: codes.astype(scale.dtype) * scale,
        }[function]
    )
    arrays = [jax.device_put(x) for x in inputs]
    yield Contender("JAX", lambda: compiled(*arrays), np.asarray, jax.block_until_ready)
