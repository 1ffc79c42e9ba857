"""The workloads as a user of PyTorch or JAX would write them, with each library's own GELU, softmax and layer norm."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks import array_programs

NAMES = ("torch", "torch.compile", "JAX")
# These use only operators, slices and methods that all three libraries spell alike.
_PORTABLE = {
    name: getattr(array_programs, name)
    for name in ("transpose_add", "column_sum", "squared_distance", "atax", "harris")
}


@dataclass(frozen=True)
class Contender:
    """A workload that is ready to run on arrays already on the GPU. `fetch` turns its result into NumPy's."""

    name: str
    call: Callable[[], Any]
    fetch: Callable[[Any], Any]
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
    torch.backends.cudnn.allow_tf32 = False  # Or float32 convolutions run in TF32.
    torch.backends.cudnn.benchmark = True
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

    tensors = list(map(upload, inputs))
    yield Contender("torch", lambda: eager(*tensors), fetch)
    torch.compiler.reset()
    # With CUDA graphs each call would first copy its inputs, which costs as much as these kernels do.
    compiled = torch.compile(eager, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True)
    yield Contender("torch.compile", lambda: compiled(*tensors), fetch)


def _in_jax(function: str, inputs: Sequence[np.ndarray]) -> Iterator[Contender]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX takes most of the GPU's memory.
    import jax

    if jax.default_backend() != "gpu":
        return
    jax.config.update("jax_default_matmul_precision", "highest")  # Or float32 products run in TF32.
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
    yield Contender("JAX", lambda: compiled(*arrays), np.asarray, jax.block_until_ready)
