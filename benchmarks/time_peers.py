"""The stencils in PyTorch, replayed from a CUDA graph, and in JAX, as one `fori_loop`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks.contest import Contender, Entrant
from benchmarks.peers import inductor, jax_on_gpu, torch_on_gpu
from benchmarks.time_programs import five_points, next_pressure, seven_points

# Gives an array with a part of it replaced, which PyTorch does in place and JAX does not.
Put = Callable[[Any, Any, Any], Any]
# torch.compile cannot trace `np.s_`.
EARLIER, LATER, INNER = slice(None, -1), slice(1, None), slice(2, -2)


def _two_sweeps(sweep, put, a, b):
    inside = (slice(1, -1),) * a.ndim
    b = put(b, inside, sweep(a))
    return put(a, inside, sweep(b)), b


def _fdtd2d(put, ex, ey, hz):
    ey = put(ey, LATER, ey[1:] - 0.5 * (hz[1:] - hz[:-1]))
    ex = put(ex, (slice(None), LATER), ex[:, 1:] - 0.5 * (hz[:, 1:] - hz[:, :-1]))
    curl = ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1]
    return ex, ey, put(hz, (EARLIER, EARLIER), hz[:-1, :-1] - 0.7 * curl)


def _acoustic2d(put, earlier, now, velocity):
    earlier = put(earlier, (INNER, INNER), next_pressure(earlier, now, velocity))
    return earlier, put(now, (INNER, INNER), next_pressure(now, earlier, velocity)), velocity


# The body of each loop, and how many of the workload's steps it takes.
BODIES = {
    "jacobi2d": (partial(_two_sweeps, five_points), 2),
    "heat3d": (partial(_two_sweeps, seven_points), 2),
    "fdtd2d": (_fdtd2d, 1),
    "acoustic2d": (_acoustic2d, 2),
}


def put_in_place(array: Any, part: Any, value: Any) -> Any:
    array[part] = value
    return array


def entrants(name: str, inputs: Sequence[np.ndarray], steps: int) -> dict[str, Entrant]:
    """The first call of each starts from `inputs`, and gives them all."""
    body, each = BODIES[name]
    in_place = partial(_in_torch, lambda *arrays: body(put_in_place, *arrays), inputs, steps // each)
    anew = partial(body, lambda array, part, value: array.at[part].set(value))
    return {
        "torch": partial(in_place, compiled=False),
        "torch.compile": partial(in_place, compiled=True),
        "JAX": partial(_in_jax, anew, inputs, steps // each),
    }


def _in_torch(body: Callable[..., Any], inputs: Sequence[np.ndarray], turns: int, compiled: bool) -> Contender | None:
    if not (torch := torch_on_gpu()):
        return None
    tensors, turn = [torch.from_numpy(x).cuda() for x in inputs], inductor(body) if compiled else body
    turn(*(tensor.clone() for tensor in tensors))  # Compiles, which a capture does not allow.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(turns):
            turn(*tensors)
    return Contender(graph.replay, lambda _: [tensor.cpu().numpy() for tensor in tensors])


def _in_jax(body: Callable[..., Any], inputs: Sequence[np.ndarray], turns: int) -> Contender | None:
    if not (jax := jax_on_gpu()):
        return None
    loop = jax.jit(lambda *arrays: jax.lax.fori_loop(0, turns, lambda _, state: body(*state), arrays))
    arrays = [jax.device_put(x) for x in inputs]
    return Contender(lambda: loop(*arrays), lambda state: list(map(np.asarray, state)), jax.block_until_ready)
