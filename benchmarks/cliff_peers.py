"""The cliffs as a user of PyTorch or JAX would write them, with each library's own routines where it has them.

PyTorch's loops are replayed from a CUDA graph, and `torch.compile` gets their bodies. JAX's are loops of its own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.cliff_programs import EX, EY, WEIGHTS
from benchmarks.contest import Contender, Entrant
from benchmarks.peers import inductor, jax_on_gpu, torch_on_gpu

# Eager PyTorch stores every pair of bodies, so it takes so many at a time.
SLAB = 2048
# The others have few launches, or ask the GPU for a value, which a graph cannot.
_IN_A_GRAPH = {"viterbi", "lbm_d2q9", "life", "neumann", "leapfrog"}


def entrants(name: str, inputs: Sequence[Any]) -> dict[str, Entrant]:
    """Each gives a list of arrays."""
    name, inputs = ("nbody", inputs[:2]) if name == "nbody_loops" else (name, inputs)
    return {
        "torch": partial(_in_torch, name, inputs, compiled=False),
        "torch.compile": partial(_in_torch, name, inputs, compiled=True),
        "JAX": partial(_in_jax, name, inputs),
    }


def _listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple) else [result]


def _in_torch(name: str, inputs: Sequence[Any], compiled: bool) -> Contender | None:
    if not (torch := torch_on_gpu()):
        return None
    function = getattr(_Torch(torch, compiled), name)
    arguments = [x if isinstance(x, int) else torch.from_numpy(np.asarray(x)).cuda() for x in inputs]

    def fetch(result: Any) -> list[np.ndarray]:
        return [x.cpu().numpy() for x in _listed(result)]

    if name not in _IN_A_GRAPH:
        return Contender(lambda: function(*arguments), fetch, takes_own_turns=compiled)
    function(*arguments)  # Compiles, which a capture does not allow.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*arguments)
    return Contender(lambda: (graph.replay(), arguments), lambda _: fetch(result))  # A graph keeps no argument alive.


def _in_jax(name: str, inputs: Sequence[Any]) -> Contender | None:
    if not (jax := jax_on_gpu()):
        return None
    jax.config.update("jax_enable_x64", any(np.asarray(x).dtype == np.float64 for x in inputs))
    steps = [position for position, x in enumerate(inputs) if isinstance(x, int)]
    arguments = [x if isinstance(x, int) else jax.device_put(x) for x in inputs]
    function = jax.jit(getattr(_Jax(jax), name), static_argnums=steps)
    function.lower(*arguments).compile()
    return Contender(lambda: function(*arguments), lambda y: list(map(np.asarray, _listed(y))), jax.block_until_ready)


# Steps that both libraries spell alike. `xp` is `torch` or `jax.numpy`.


def _combine(earlier, later):
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


def _pull(xp, some, position, mass):
    d = position[None, :, :] - some[:, None, :]
    inverse = 1 / xp.sqrt((d * d).sum(2) + 1e-4)
    return (d * (mass * inverse * inverse * inverse)[:, :, None]).sum(1)


def _collide_and_stream(xp, f):
    rho = f.sum(0)
    ux = (f[1] - f[3] + f[5] - f[6] - f[7] + f[8]) / rho
    uy = (f[2] - f[4] + f[5] + f[6] - f[7] - f[8]) / rho
    moved = []
    for i in range(9):
        eu = EX[i] * ux + EY[i] * uy
        equilibrium = WEIGHTS[i] * rho * (1 + 3 * eu + 4.5 * eu**2 - 1.5 * (ux**2 + uy**2))
        moved.append(xp.roll(f[i] + 1.2 * (equilibrium - f[i]), (EX[i], EY[i]), (1, 0)))
    return xp.stack(moved)


def _generation(xp, board):
    n = sum(xp.roll(board, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
    return xp.asarray((n == 3) | ((board == 1) & (n == 2)), dtype=xp.uint8)


def _around(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]


def _framed(xp, inner):
    """Each side repeats its neighbour, but for the last row, which is zero."""
    wide = xp.concatenate([inner[:, :1], inner, inner[:, -1:]], 1)
    return xp.concatenate([wide[:1], wide, xp.zeros_like(wide[:1])])


def _kick(x, v):
    d = x[:, None] - x
    v = v + (d / (d * d + 0.1) ** 1.5).sum(1) * 0.01
    x = x + v * 0.01
    return x, v, abs(x[:, None] - x).sum()


class _Torch:
    def __init__(self, torch: Any, compiled: bool) -> None:
        self.torch, self.compiled, self._made = torch, compiled, dict[Any, Any]()

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.compiled and function.__code__ not in self._made:
            self._made[function.__code__] = inductor(function)
        return self._made.get(function.__code__, function)(*arguments)

    def _repeated(self, function: Callable[..., Any], state: Any, steps: int, *fixed: Any) -> Any:
        for _ in range(steps):
            state = self._run(function, state, *fixed)
        return state

    def histogram(self, image):
        return self.torch.bincount(image.ravel(), minlength=256)  # The compiler leaves it as it is.

    def scatter_add(self, out, index, values):
        return self._run(lambda out, index, values: out.index_add_(0, index, values), out, index, values)

    def spmv_coo(self, *arrays):
        return self._run(lambda x, i, j, a: x.new_zeros(len(x)).index_add_(0, i, a * x.index_select(0, j)), *arrays)

    def permute(self, x, order):
        return self._run(lambda x, order: x.new_empty(len(x)).index_put_((order,), x), x, order)

    def ema(self, x, alpha):
        torch = self.torch
        scan = import_module("torch._higher_order_ops.associative_scan").associative_scan
        mode = "pointwise" if self.compiled else "generic"

        def smoothed(x, alpha):
            is_first = torch.arange(len(x), device=x.device) == 0
            kept, added = torch.where(is_first, 0, 1 - alpha), torch.where(is_first, x, alpha * x)
            return scan(_combine, (kept, added), 0, combine_mode=mode)[1]

        return self._run(smoothed, x, alpha)

    def viterbi(self, transition, emission):
        def step(score, transition, emitted):
            best, came_from = (score[:, :, None] + transition).max(1)
            return best + emitted, came_from.int()

        by_time = emission.transpose(0, 1).contiguous()
        score, back = by_time[0], [self.torch.zeros_like(by_time[0], dtype=self.torch.int32)]
        for emitted in by_time[1:]:
            score, came_from = self._run(step, score, transition, emitted)
            back.append(came_from)
        return score, self.torch.stack(back, 1)

    def cholesky_numpy(self, a):
        return self.torch.linalg.cholesky_ex(a).L

    def lu_numpy(self, a):
        return self.torch.linalg.lu_factor_ex(a, pivot=False).LU

    def triangular_solve(self, low, b):
        return self.torch.linalg.solve_triangular(low, b, upper=False)

    def nbody(self, position, mass):
        slabs = [position] if self.compiled else position.split(SLAB)
        return self.torch.cat([self._run(_pull, self.torch, some, position, mass) for some in slabs])

    def max_pool(self, x):
        pool = self.torch.nn.functional.max_pool2d
        return self._run(lambda x: pool(x, 3, 2, 1), x)

    def lbm_d2q9(self, f, steps):
        return self._repeated(lambda f, xp: _collide_and_stream(xp, f), f, steps, self.torch)

    def life(self, board, steps):
        return self._repeated(lambda board, xp: _generation(xp, board), board, steps, self.torch)

    def jacobi_converge(self, u, f, steps):
        def step(u, f):
            new = u.clone()
            new[1:-1, 1:-1] = 0.25 * (_around(u) - f[1:-1, 1:-1])
            return new, (new - u).abs().max() < 1e-6

        for _ in range(steps):
            u, is_done = self._run(step, u, f)
            if is_done:
                break
        return u

    def neumann(self, p, b, sweeps):
        return self._repeated(lambda p, b, xp: _framed(xp, _around(p) / 4 - b[1:-1, 1:-1]), p, sweeps, b, self.torch)

    def leapfrog(self, x, v, energy):
        totals = []
        for _ in energy:
            x, v, total = self._run(_kick, x, v)
            totals.append(total)
        return self.torch.stack(totals)


class _Jax:
    def __init__(self, jax: Any) -> None:
        self.xp, self.lax = jax.numpy, jax.lax

    def histogram(self, image):
        return self.xp.bincount(image.ravel(), length=256)

    def scatter_add(self, out, index, values):
        return out.at[index].add(values)

    def spmv_coo(self, x, rows, columns, values):
        return self.xp.zeros_like(x).at[rows].add(values * x[columns])

    def permute(self, x, order):
        return self.xp.empty_like(x).at[order].set(x)

    def ema(self, x, alpha):
        kept, added = self.xp.full_like(x, 1 - alpha).at[0].set(0), (alpha * x).at[0].set(x[0])
        return self.lax.associative_scan(_combine, (kept, added))[1]

    def viterbi(self, transition, emission):
        def step(score, emitted):
            paths = score[:, :, None] + transition
            return paths.max(1) + emitted, paths.argmax(1)

        score, back = self.lax.scan(step, emission[:, 0], emission[:, 1:].swapaxes(0, 1))
        return score, self.xp.pad(back.swapaxes(0, 1), ((0, 0), (1, 0), (0, 0)))

    def cholesky_numpy(self, a):
        return self.lax.linalg.cholesky(a, symmetrize_input=False)

    def lu_numpy(self, a):
        return self.lax.linalg.lu(a)[0]  # It searches for pivots, and this matrix has them on its diagonal.

    def triangular_solve(self, low, b):
        return self.lax.linalg.triangular_solve(low, b, left_side=True, lower=True)

    def nbody(self, position, mass):
        return _pull(self.xp, position, position, mass)

    def max_pool(self, x):
        return self.lax.reduce_window(x, -np.inf, self.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0)] * 2 + [(1, 1)] * 2)

    def lbm_d2q9(self, f, steps):
        return self.lax.fori_loop(0, steps, lambda _, f: _collide_and_stream(self.xp, f), f, unroll=2)

    def life(self, board, steps):
        return self.lax.fori_loop(0, steps, lambda _, board: _generation(self.xp, board), board, unroll=2)

    def jacobi_converge(self, u, f, steps):
        def step(state):
            count, u, _ = state
            new = u.at[1:-1, 1:-1].set(0.25 * (_around(u) - f[1:-1, 1:-1]))
            return count + 1, new, abs(new - u).max()

        return self.lax.while_loop(lambda state: (state[0] < steps) & ~(state[2] < 1e-6), step, (0, u, np.inf))[1]

    def neumann(self, p, b, sweeps):
        return self.lax.fori_loop(0, sweeps, lambda _, p: _framed(self.xp, _around(p) / 4 - b[1:-1, 1:-1]), p, unroll=2)

    def leapfrog(self, x, v, energy):
        def step(state, _):
            *state, total = _kick(*state)
            return tuple(state), total

        return self.lax.scan(step, (x, v), energy)[1]
