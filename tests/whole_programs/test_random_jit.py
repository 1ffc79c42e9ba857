"""`jit` of random NumPy functions against NumPy, over shapes that change, dtypes, strides and overlap."""

import random

import numpy as np
import pytest

import polysched as ps
from polysched.model.dtypes import BFLOAT16
from polysched.testing import assert_agrees
from polysched.testing.random_programs import function_of
from tests.support.tracing import assert_same, sample
from tests.support.values import REAL_DTYPES

# ml_dtypes promotes bfloat16 with few other dtypes.
DTYPES = [dtype for dtype in REAL_DTYPES.values() if dtype != BFLOAT16] + [np.dtype(np.float32)] * 4
FORMS = [
    "({} + {})", "({} - {})", "({} * {})", "({} // {})", "({} % {})", "({} < {})", "np.maximum({}, {})", "abs({})",
    "np.where({} > 1, {}, {})", "np.asarray({}).astype(np.float32)", "np.clip({}, 1, 4)", "np.flip({})",
]  # fmt: skip
ENDINGS = [
    "return t", "return t", "return t, t * {0}", "a[...] = t", "a[...] = t; return b + c", "a[...] = a + t * {0}",
    "a[..., 1:] = t[..., :-1]", "a[..., ::2] = t[..., ::2]", "return t[..., 1:] * t[..., :-1]", "return t.T * 2",
    "return t.reshape(-1) * 2", "a[...] = np.flip(t)", "return t[..., None] * a[..., None, :]",
]  # fmt: skip


def expression(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "c", "b", "c", "3", "np.int16(2)"])
    return rng.choice(FORMS).format(*(expression(rng, rng.randrange(depth)) for _ in range(3)))


class Layout:
    """How an argument lies in its buffer: which axes it has or broadcasts, in what order, with what steps and gaps."""

    def __init__(self, rng, rank, whole):
        plain = rng.random() < 0.5
        self.axes = range(0 if whole else rng.choice([0, rng.randint(0, rank)]), rank)
        self.ones = [] if whole else [axis for axis in self.axes if rng.random() < 0.25]
        self.order = list(self.axes) if plain else rng.sample(self.axes, len(self.axes))
        self.steps = {axis: 1 if plain else rng.choice([1, 1, 2, -1]) for axis in self.axes}
        self.gap, self.start = 0 if plain else rng.choice([0, 1, 4]), rng.choice([0, 0, 0, 1, 3, 4])

    def view(self, buffer, shape):
        extents = {axis: 1 if axis in self.ones else shape[axis] for axis in self.axes}
        room = [abs(self.steps[axis]) * extents[axis] + self.gap for axis in self.order]
        base = buffer[self.start :][: int(np.prod(room))].reshape(room).transpose(np.argsort(self.order).astype(int))
        stepped = base[(*(slice(None, None, self.steps[axis]) for axis in self.axes), ...)]
        return stepped[(*map(slice, extents.values()), ...)]


def aligned(values):
    raw = np.empty(values.nbytes + 16, np.uint8)
    buffer = raw[-raw.ctypes.data % 16 :][: values.nbytes].view(values.dtype)
    buffer[...] = values
    return buffer


def random_shape(rng, rank):
    return [*rng.choices([0, 1, 2, 3, 3, 4, 5, 7], k=rank - 1), rng.choice([0, 1, 2, 3, 4, 8, 13, 16, 33, 64, 131])]


def random_case(rng):
    """A function that NumPy accepts, and the dtype of each argument."""
    while True:
        lines = [f"t = a * {expression(rng, 2)}", rng.choice(ENDINGS).format(expression(rng, 1))]
        dtypes = rng.choices(DTYPES, k=3) if rng.random() < 0.6 else [rng.choice(DTYPES)] * 3
        source = "def f(a, b, c):\n" + "".join(f"    {line}\n" for line in lines)
        try:
            # A cast of a float that an integer cannot hold is undefined.
            with np.errstate(all="ignore"):
                found = function_of(source.replace("a[...] = ", "return "))(*(np.ones(2, each) for each in dtypes))
                product = function_of(f"def f(a, b, c):\n    return {lines[0][4:]}")(*(np.ones(2, d) for d in dtypes))
        except TypeError:
            continue
        floats = any(np.asarray(value).dtype.kind == "f" for value in (found, product) if type(value) is np.ndarray)
        if "] = " not in lines[1] or dtypes[0].kind == "f" or not floats:
            return source, dtypes


@pytest.mark.parametrize("seed", range(16))
def test_elementwise_functions(seed):
    rng = random.Random(seed)
    source, dtypes = random_case(rng)
    rank = rng.choice([1, 2, 2, 3])
    layouts = [Layout(rng, rank, whole=not n) for n in range(3)]
    shares = dtypes[0] == dtypes[1] and rng.random() < 0.4
    function = function_of(source)
    jitted = ps.jit(function, target="sim")
    print(source, dtypes, [vars(layout) for layout in layouts], "a and b share memory" * shares)
    for shape in (random_shape(rng, rank) for _ in range(4)):
        print(shape)
        count = int(np.prod([2 * max(extent, 1) + 4 for extent in shape])) + 4
        outcomes = []
        for callee in jitted, function:
            buffers = [aligned(sample(count, dtype=dtype, seed=n)) for n, dtype in enumerate(dtypes)]
            buffers[1] = buffers[0 if shares else 1]
            with np.errstate(all="ignore"):
                result = callee(*(layout.view(buffer, shape) for layout, buffer in zip(layouts, buffers, strict=True)))
            outcomes.append((result, buffers))
        assert_same(*outcomes)


FOLDS = [
    "{}.sum({})", "{}.max({})", "{}.min({})", "{}.mean({})", "{}.argmax({})", "{}.argmin({})", "{}.var({})",
    "({} > 1).any({})", "({} != 3).all({})", "np.sign({}).prod({})", "np.count_nonzero({} > 0, {})",
]  # fmt: skip
TERMS = ["a", "a", "(a * b)", "(a - b)", "abs(a)", "np.flip(a)", "np.where(b > 0, a, 1)"]


def random_reduction(rng):
    """A function of `a`, and of `b` along its last axis, that folds or scans once or twice; and its specifications."""
    rank = rng.choice([1, 2, 2, 2, 3])
    axis = rng.choice([None, *range(rank), rank - 1, (0, rank - 1) if rank > 2 else 0])
    one = rng.choice([fold for fold in FOLDS if "arg" not in fold or not isinstance(axis, tuple)])
    first = one.format(rng.choice(TERMS), f"axis={axis}, keepdims=True")
    line = rng.choice(
        [
            one.format(rng.choice(TERMS), f"axis={axis}"),
            f"a * 2 + {first}",
            f"(a - {first}).sum(axis={rng.choice([axis, -1])})",
            f"{first}, a.sum(axis={rng.choice([axis, 0])})",
            f"np.cumsum({rng.choice(TERMS)}, axis={rng.randrange(rank)})",
            f"np.maximum.accumulate({rng.choice(TERMS)}, axis={rng.randrange(rank)}) + b",
        ]
    )
    extents = [str(rng.choice([1, 3, 4, 17, 64, name, name])) for name in "KM"[3 - rank :]]
    extents.append(str(rng.choice([2, 7, 32, 100, 257, 1030, 70001 if rank == 1 else 2050, "N", "N"])))
    dtype = rng.choice(["f32", "f32", "f32", "f64", "i32", "i8", "u16", "i64"])
    return f"def f(a, b):\n    return {line}\n", f"{dtype}[{','.join(extents)}]", f"{dtype}[{extents[-1]}]"


@pytest.mark.filterwarnings("ignore:f is not compared")
@pytest.mark.parametrize("seed", range(12))
def test_reductions_and_scans(seed):
    source, *specifications = random_reduction(random.Random(seed))
    print(source, specifications)
    function = function_of(source)
    assert_agrees(ps.trace(function, *specifications).auto(target="sim"), function)
