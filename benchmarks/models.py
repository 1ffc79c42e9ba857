"""An MLP and a transformer block under `torch.compile`: polysched beside Inductor and eager PyTorch, on a GPU.

python -m benchmarks.models
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.gpu import find_gpu

BATCH, TOKENS, WIDTH, HEADS = 8, 512, 1024, 16
COMPILERS = {"mode": "max-autotune-no-cudagraphs"}, {"backend": "polysched"}
# The largest error allowed, as a part of the largest value of eager's result.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2}


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class Block(nn.Module):
    """Causal self-attention and an MLP, each after a layer norm and beside a residual connection."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), mlp(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def inference(model: Any, x: torch.Tensor) -> list[torch.Tensor]:
    with torch.no_grad():
        return [model(x)]


def training(model: Any, x: torch.Tensor) -> list[torch.Tensor]:
    return list(torch.autograd.grad(model(x), list(model.parameters()), x))


def row(microseconds: Callable[[Callable[[], Any]], float], step: Any, model: nn.Module, x: torch.Tensor) -> list[str]:
    """Eager, Inductor and polysched. One whose results are not eager's is not timed."""
    expected, cells = step(model, x), [f"{microseconds(partial(step, model, x)):.0f}"]
    for options in COMPILERS:
        torch.compiler.reset()
        call = partial(step, torch.compile(model, dynamic=False, **options), x)
        pairs = zip(call(), expected, strict=True)
        right = all((a - b).abs().max() <= TOLERANCES[x.dtype] * b.abs().max() for a, b in pairs)
        cells.append(f"{microseconds(call):.0f}" if right else "wrong")
    return cells


def main() -> None:
    with find_gpu() as gpu:
        if gpu is None or not torch.cuda.is_available():
            sys.exit("This benchmark needs a GPU, and a build of PyTorch that sees it.")
        print(f"{gpu.name}, PyTorch {torch.__version__}, input {BATCH}x{TOKENS}x{WIDTH}, in µs\n")
        print("| Model | Dtype | Step | Eager | Inductor | polysched |\n|---|---|---|---|---|---|")
        for name, model in ("MLP", mlp(WIDTH)), ("Block", Block(WIDTH, HEADS)):
            for dtype in TOLERANCES:
                x = torch.randn(BATCH, TOKENS, WIDTH, dtype=dtype, device="cuda")
                for step in inference, training:
                    cells = row(gpu.microseconds, step, model.to(x), x)
                    print(f"| {name} | {dtype} | {step.__name__} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
