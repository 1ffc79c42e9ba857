"""The chains as a user of PyTorch or JAX would write them, and by PyTorch's own kernels for attention.

"torch", "torch.compile" and "JAX" get the same few lines as we do, though Inductor may put a fused kernel in their
place. Each back end of `scaled_dot_product_attention` is a peer by itself, so the report's best peer is the fastest.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks import chain_programs as programs
from benchmarks.chain_programs import CAP, WINDOW
from benchmarks.contest import Contender, Entrant
from benchmarks.peers import FLEX, SDPA, inductor, jax_on_gpu, torch_on_gpu

# Eager PyTorch stores the differences of all pairs, so it takes so many points at a time.
SLAB = 1 << 15
_BY_SDPA = "attention", "attention_causal", "attention_bias", "gqa_decode"
_BY_FLEX = "attention_causal", "attention_window", "attention_bias", "attention_soft_cap"


def entrants(name: str, inputs: Sequence[np.ndarray]) -> dict[str, Entrant]:
    found: dict[str, Entrant] = {
        "torch": partial(_in_torch, partial(plain, name, compiled=False), inputs, compiles=False),
        "torch.compile": partial(_in_torch, partial(plain, name, compiled=True), inputs, compiles=True),
        "JAX": partial(_in_jax, name, inputs),
    }
    for peer, backend in SDPA.items() if name in _BY_SDPA else ():
        found[peer] = partial(_in_torch, partial(by_sdpa, name, backend), inputs, compiles=False)
    if name in _BY_FLEX:
        found[FLEX] = partial(_in_torch, partial(by_flex, name), inputs, compiles=True)
    return found


def _in_torch(make: Callable[..., Any], inputs: Sequence[np.ndarray], compiles: bool) -> Contender | None:
    """`make` takes the package and the tensors, and gives the function of those tensors."""
    if not (torch := torch_on_gpu()):
        return None
    tensors = [torch.from_numpy(x).cuda() for x in inputs]
    function = make(torch, tensors)
    return Contender(lambda: function(*tensors), lambda y: y.cpu().numpy(), takes_own_turns=compiles)


def _in_jax(name: str, inputs: Sequence[np.ndarray]) -> Contender | None:
    if not (jax := jax_on_gpu()):
        return None
    arrays = [jax.device_put(x) for x in inputs]
    function = jax.jit(getattr(_Jax(jax), name))
    function.lower(*arrays).compile()
    return Contender(lambda: function(*arrays), np.asarray, jax.block_until_ready)


def plain(name: str, torch: Any, tensors: Sequence[Any], compiled: bool) -> Callable[..., Any]:
    library = _Torch(torch, tensors[0].device, slab=len(tensors[0]) if compiled else SLAB)
    return inductor(getattr(library, name)) if compiled else getattr(library, name)


def by_sdpa(name: str, backend: str, torch: Any, _: Sequence[Any]) -> Callable[..., Any]:
    """In decoding, the heads that share a cache are the queries of one head."""
    kernels = import_module("torch.nn.attention")

    def attend(q, k, v, bias=None):
        mask = None if bias is None else bias[None, None]
        with kernels.sdpa_kernel(getattr(kernels.SDPBackend, backend)):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=name == "attention_causal")

    return attend


def by_flex(name: str, torch: Any, tensors: Sequence[Any]) -> Callable[..., Any]:
    """The mask of blocks is made once, outside of what is timed."""
    flex, length = import_module("torch.nn.attention.flex_attention"), tensors[0].shape[-2]
    masks = {
        "attention_causal": lambda b, h, i, j: i >= j,
        "attention_window": lambda b, h, i, j: (i >= j) & (i - j < WINDOW),
    }
    changes = {
        "attention_bias": lambda score, b, h, i, j: score + tensors[3][i, j],
        "attention_soft_cap": lambda score, b, h, i, j: CAP * torch.tanh(score / CAP),
    }
    blocks = None
    if name in masks:
        blocks = flex.create_block_mask(masks[name], None, None, length, length, device=tensors[0].device)
    compiled = inductor(flex.flex_attention)
    return lambda q, k, v, *_: compiled(q, k, v, score_mod=changes.get(name), block_mask=blocks)


class _Library:
    """What both libraries spell alike. `xp` is `torch` or `jax.numpy`."""

    xp: Any
    softmax: Callable[..., Any]
    sigmoid: Callable[..., Any]
    logsumexp: Callable[..., Any]
    arange: Callable[..., Any]

    def attention(self, q, k, v):
        return self.softmax(programs.scores(q, k), -1) @ v

    gqa_decode = attention

    def attention_causal(self, q, k, v):
        return self._looking_back(q, k, v, q.shape[-2])

    def attention_window(self, q, k, v):
        return self._looking_back(q, k, v, WINDOW)

    def _looking_back(self, q, k, v, keys):
        position = self.arange(q.shape[-2])
        back = position[:, None] - position
        return self.softmax(self.xp.where((back >= 0) & (back < keys), programs.scores(q, k), -np.inf), -1) @ v

    def attention_bias(self, q, k, v, bias):
        return self.softmax(programs.scores(q, k) + bias, -1) @ v

    def attention_soft_cap(self, q, k, v):
        return self.softmax(CAP * self.xp.tanh(programs.scores(q, k) / CAP), -1) @ v

    def attention_sigmoid(self, q, k, v):
        return self.sigmoid(programs.scores(q, k)) @ v

    def nearest(self, q, x):
        return self._squared_distances(q, x).argmin(1)

    def kernel_sum(self, x, y, weights):
        return self.xp.exp(-self._squared_distances(x, y) / x.shape[1]) @ weights

    def _squared_distances(self, x, y):
        return (x * x).sum(1)[:, None] - 2 * x @ y.T + (y * y).sum(1)

    def log_partition(self, x, weights, bias):
        return self.logsumexp(x @ weights.T + bias, 1)


class _Torch(_Library):
    def __init__(self, torch: Any, device: Any, slab: int) -> None:
        self.xp, self.slab, self.arange = torch, slab, partial(torch.arange, device=device)
        self.softmax, self.sigmoid, self.logsumexp = torch.softmax, torch.sigmoid, torch.logsumexp

    def kmeans_step(self, x, centres):
        labels = self.xp.cat([((part[:, None] - centres) ** 2).sum(2).argmin(1) for part in x.split(self.slab)])
        counts = centres.new_zeros(len(centres)).index_add(0, labels, x.new_ones(len(x)))
        return self.xp.zeros_like(centres).index_add(0, labels, x) / counts[:, None]


class _Jax(_Library):
    def __init__(self, jax: Any) -> None:
        self.xp, self.arange = jax.numpy, jax.numpy.arange
        self.softmax, self.sigmoid, self.logsumexp = jax.nn.softmax, jax.nn.sigmoid, jax.nn.logsumexp

    def kmeans_step(self, x, centres):
        labels = ((x[:, None] - centres) ** 2).sum(2).argmin(1)
        counts = self.xp.bincount(labels, length=len(centres))
        return self.xp.zeros_like(centres).at[labels].add(x) / counts[:, None]
