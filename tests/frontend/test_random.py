"""Seeded random programs against NumPy: expressions over any dtypes and strides, overlapping writes, and loop nests."""

import random

import numpy as np
import pytest

from polysched.errors import ArgumentError, Unsupported
from polysched.model.dtypes import HALVES
from tests.support.tracing import agrees, check, sample, state_of
from tests.support.values import REAL_DTYPES

SEEDS = range(60)


def function_of(tmp_path, parameters, lines):
    path, names = tmp_path / "random_program.py", {"np": np}
    path.write_text(f"def f({parameters}):\n" + "".join(f"    {line}\n" for line in lines))
    print(path.read_text())
    exec(compile(path.read_text(), str(path), "exec"), names)
    return names["f"]


def strided(rng, shape, dtype):
    """An array of this shape whose axes lie in any order, with any steps and offsets."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 2, -1]) for _ in shape]
    base = sample(*(2 * shape[axis] + 1 for axis in order), dtype=dtype, seed=rng.randrange(99))
    view = base.transpose(np.argsort(order).astype(int))[(*(slice(None, None, step) for step in steps), ...)]
    return view[(*(slice(start := rng.randrange(2), start + extent) for extent in shape), ...)]


def expression(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "c", "a", "b", "c", "3", "1.5", "True", "np.int16(2)", "np.float32(0.5)"])
    forms = [
        "({} + {})", "({} - {})", "({} * {})", "({} / {})", "({} // {})", "({} % {})", "({} < {})", "({} == {})",
        "({} & {})", "np.maximum({}, {})", "np.where({} > 1, {}, {})", "abs({})", "np.negative({})", "np.square({})",
        "np.asarray({}).astype(np.float32)", "np.clip({}, 1, 4)", "np.sign({})", "np.flip({})", "np.logical_or({}, {})",
    ]  # fmt: skip
    return rng.choice(forms).format(*(expression(rng, rng.randrange(depth)) for _ in range(3)))


@pytest.mark.parametrize("seed", SEEDS)
def test_expressions(tmp_path, seed):
    rng = random.Random(seed)
    shape = [rng.choice([0, 1, 2, 2, 3, 3, 3]) for _ in range(rng.randrange(4))]
    shapes = [[rng.choice([n, n, 1]) for n in shape[rng.randrange(len(shape) + 1) * (k > 0) :]] for k in range(3)]
    args = [strided(rng, each, rng.choice(list(REAL_DTYPES.values()))) for each in shapes]
    # Half precision may keep more bits than NumPy does, which `//` and `<` would turn into other answers.
    args = [a.astype(np.float32) if a.dtype in HALVES and seed % 4 else a for a in args]
    function = function_of(
        tmp_path, "a, b, c", [f"t = a + {expression(rng, 3)}", f"return t, t * {expression(rng, 2)}"]
    )
    try:
        with np.errstate(all="ignore"):
            function(*args)
    except (TypeError, OverflowError):
        with pytest.raises((ArgumentError, Unsupported)):
            state_of(function, *args)
    else:
        check(function, *args)


@pytest.mark.parametrize("seed", SEEDS)
def test_overlapping_writes(tmp_path, seed):
    rng = random.Random(seed)

    def part(name):
        def axis():
            step = rng.choice([1, 1, 2, -1])
            start = rng.randrange(4 - abs(step)) + (step < 0)
            return f"{start}:{start + 2 * step if start + 2 * step >= 0 else ''}:{step}"

        return f"{name}[{axis()}, {axis()}]{rng.choice(['', '', '.T'])}"

    lines = [f"t = {part('y')} * 2"]
    for _ in range(3):
        target, first, second = (part(rng.choice("xy")) for _ in range(3))
        forms = [
            "{}[...] = {} + {}",
            "{}[...] += {} * t - {}",
            "np.subtract({1}, {2}, out={0})",
            "{}[:], t = t, {} - {}[0]",
        ]
        lines.append(rng.choice(forms).format(target, first, second))
    base = sample(5, 5, dtype=float)
    y = rng.choice([base[:4, :4], base[1:, 1:], base[:4, :4].T, sample(4, 4, dtype=float)])
    check(function_of(tmp_path, "x, y", [*lines, "return t"]), base[:4, :4], y)


class Nest:
    """Writes a loop program over the vectors x and y of length n, the matrix A, and the scalars s, t and k."""

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def position(self, loops):
        at = self.rng.choice(loops or ["0"])
        return self.rng.choice([at, at, at, f"n - 1 - {at}", f"{at} - 1", f"{at} // 2", "k % n", "-1"])

    def element(self, loops):
        return self.rng.choice(["x[{}]", "y[{}]", "A[{}, {}]"]).format(self.position(loops), self.position(loops))

    def value(self, loops):
        leaves = [
            self.element(loops),
            self.element(loops),
            "s",
            "t",
            "0.5",
            f"x[:{self.rng.choice(loops or ['n'])}].sum()",
        ]
        forms = ["{}", "{} + {}", "{} - 0.5 * {}", "max({}, {})", f"({{}} if {self.test(loops)} else {{}})"]
        return self.rng.choice(forms).format(*self.rng.sample(leaves, 2))

    def test(self, loops):
        at = self.rng.choice(loops or ["n"])
        tests = [f"{at} > 1", f"{at} % 2 == 0", f"{self.element(loops)} > 0.1", "s < t", f"{at} + 1 < n", "k > 2"]
        return self.rng.choice(["{}", "{}", "{} and {}", "not ({} or {})", "{} or {}"]).format(
            *self.rng.sample(tests, 2)
        )

    def block(self, loops, depth):
        return [line for _ in range(self.rng.randint(1, 3)) for line in self.statement(loops, depth)]

    def nested(self, head, loops, depth):
        return [head, *(f"    {line}" for line in self.block(loops, depth - 1))]

    def statement(self, loops, depth):
        kind = self.rng.random()
        if depth and len(loops) < 2 and kind < (0.35 if loops else 0.8):
            outer = loops[-1] if loops else "n"
            limits = self.rng.choice(["n", f"{outer}", "1, n, 2", "n - 1, -1, -1", f"{outer} - 1, 0, -2"])
            name = "ij"[len(loops)]
            return self.nested(f"for {name} in range({limits}):", [*loops, name], depth)
        if depth and kind < 0.6:
            lines = self.nested(f"if {self.test(loops)}:", loops, depth)
            lines += ["    continue"] * (bool(loops) and self.rng.random() < 0.2)
            return lines + (self.nested("else:", loops, depth) if self.rng.random() < 0.4 else [])
        target, value = self.element(loops), self.value(loops)
        forms = [f"{target} = {value}", f"{target} += {value}", f"s += {value}", f"t = {value}", f"s, t = t, {value}"]
        forms += [
            "k += 1",
            f"{target}, s = s, {target}",
            f"A[{self.position(loops)}] -= x[::-1] * t",
            "u = u[::-1] + y",
        ]
        return [self.rng.choice(forms)]


@pytest.mark.parametrize("seed", SEEDS)
def test_loop_nests(tmp_path, seed):
    lines = ["n, s, t, k, u = len(x), 0.0, x[0], 0, y * 2", *Nest(seed).block([], 3), "y[0] = s + t + k", "return u"]
    function = function_of(tmp_path, "x, y, A", lines)
    state = state_of(function, "f64[N]", "f64[N]", "f64[N,N]")
    for n in 1, 2, 5:
        args = sample(n, dtype=float), sample(n, dtype=float, seed=1), sample(n, n, dtype=float)
        agrees(state, function, *args)
    check(function, *args)


def rebinding(rng, depth, loops=()):
    """Statements that rebind, share and write to the arrays x, y, u and v, in loops and under conditions."""
    lines = []
    for _ in range(rng.randint(1, 3)):
        a, b, c = rng.sample("xyuv", 3)
        if depth and rng.random() < 0.55:
            name = "ijk"[len(loops)]
            heads = [f"for {name} in range({count}):" for count in ("len(x)", "3", *loops)]
            head = rng.choice([*heads, *heads, f"if {a}[0] > 0:", f"if {rng.choice(loops or ['len(x)'])} % 2:"])
            inner = rebinding(rng, depth - 1, (*loops, name) if head.startswith("for") else loops)
            lines += [head, *(f"    {line}" for line in inner)]
        else:
            forms = [f"{a} = {b}", f"{a} = {a} - {b}", f"{a} = {b}[::-1] + 1", f"{a} = {b}[::-1]", f"{a} = {b}.copy()"]
            forms += [f"{a}, {b} = {b}, {a}", f"{a}, {b}, {c} = {b}, {c}, {a} + 1", f"{a}[0] += 1", f"{a} -= {b}"]
            lines.append(rng.choice(forms))
    return lines


def test_shared_and_rebound_arrays_are_right_or_refused(tmp_path):
    accepted = 0
    for seed in SEEDS:
        rng = random.Random(seed)
        result = ", ".join(rng.sample("xyuv", rng.randint(1, 4)))
        function = function_of(tmp_path, "x, y", ["u, v = x + 1, y * 2", *rebinding(rng, 2), f"return {result}"])
        try:
            state = state_of(function, "f64[N]", "f64[N]")
        except Unsupported:
            continue
        accepted += 1
        for n in 1, 2, 3:
            agrees(state, function, sample(n, dtype=float), sample(n, dtype=float, seed=1))
    assert accepted > len(SEEDS) // 2
