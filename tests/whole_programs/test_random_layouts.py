"""Random chains of layout changes and elementwise operations give exactly what NumPy gives."""

import linecache
import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import polysched as ps
from polysched.frontend.trace import trace
from tests.support.tracing import sample

# Around the lengths of vectors, warps and tiles.
EXTENTS = 1, 2, 3, 4, 5, 8, 9, 12, 16, 24, 31, 32, 33, 48, 64, 65, 72, 128, 130
MOST_ELEMENTS = 40_000
NAMES = {"np": np, "sliding_window_view": sliding_window_view}


def link(generator, value):
    """The text of one more operation on `v`, which holds `value`, and the shape of the operand `{}` that it takes."""
    axis, order = generator.randrange(value.ndim), generator.sample(range(value.ndim), value.ndim)
    turned, back = [value.shape[n] for n in order], tuple(np.argsort(order).tolist())
    longer = [generator.choice(EXTENTS[:9]) if n == axis else extent for n, extent in enumerate(value.shape)]
    widths = tuple((generator.choice([0, 1, 4, 8]), generator.choice([0, 3, 4])) for _ in value.shape)
    start = generator.choice([0, 1, 4]) % value.shape[axis]
    choices = [
        *[(f"v.transpose({order})", None), (f"v + {{}}.transpose({back})", turned)] * 2,
        (f"np.concatenate([v, {{}}], {axis})", longer),
        (f"np.stack([v, {{}}], {generator.choice([0, -1])})", value.shape),
        (f"np.pad(v, {widths}, mode={generator.choice(['constant', 'edge'])!r})", None),
        (f"np.roll(v, {generator.choice([1, -3, 4, 16])}, {axis})", None),
        (f"np.flip(v, {axis})", None),
        (f"v[{':, ' * axis}{start} :: {generator.choice([1, 1, 2])}]", None),
        (f"sliding_window_view(v, {min(3, value.shape[axis])}, axis={axis})", None),
        ("v * 3 - {}", value.shape[-1:]),
    ]
    return generator.choice(choices)


def chain(seed):
    generator = random.Random(seed)

    def operand(shape):
        arguments[f"x{len(arguments)}"] = sample(*shape, dtype=generator.choice(dtypes), seed=len(arguments))
        return f"x{len(arguments) - 1}"

    dtypes, arguments = generator.choices(["i1", "i2", "i4", "f4", "i8"], k=generator.choice([1, 1, 2])), {}
    shape = [MOST_ELEMENTS]
    while np.prod(shape) >= MOST_ELEMENTS:
        shape = generator.choices(EXTENTS, k=generator.randint(2, 4))
    lines, value = [f"v = {operand(shape)}"], arguments["x0"]
    for _ in range(generator.randint(1, 4)):
        text, shape = link(generator, value)
        if value.size < MOST_ELEMENTS and value.ndim < 5:
            lines.append(f"v = {text if shape is None else text.format(operand(shape))}")
            value = eval(lines[-1][4:], {**NAMES, **arguments, "v": value})
    lines.append(generator.choice(["return v.copy()", "return v + 1", "return v.copy(), v.T.copy()"]))
    source = f"def f({', '.join(arguments)}):\n" + "".join(f"    {line}\n" for line in lines)
    name = f"<layouts {seed}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), namespace := dict(NAMES))
    print(source, *(f"{x.dtype}{x.shape}" for x in arguments.values()))
    return namespace["f"], list(arguments.values())


@pytest.mark.parametrize("seed", range(40))
def test_a_chain_gives_what_numpy_gives_at_fixed_and_symbolic_sizes(seed):
    function, arguments = chain(seed)
    axes = ((f"x{n}", axis) for n, x in enumerate(arguments) for axis, extent in enumerate(x.shape) if extent > 8)
    traced = trace(function, arguments, {}, symbolic=frozenset(axes if seed % 2 else ()), specs=False)
    module = ps.Program(traced.state, traced.notes).auto().compile(target="sim")
    np.testing.assert_equal(module(*arguments), function(*arguments))
