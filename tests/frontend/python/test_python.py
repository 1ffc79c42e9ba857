"""What the front end makes of Python itself: source files, names from outside, and constructs that it refuses."""

import inspect
import linecache
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest

from polysched.errors import Unsupported
from polysched.frontend.trace import trace
from tests.support.tracing import agrees, sample, state_of

LOG = []
REFUSED = []


def refused(construct):
    """The function's last line, or the one that ends in `# here`, is refused with these words."""
    return lambda function: REFUSED.append(pytest.param(function, construct, id=function.__name__))


@refused("numpy.sort")
def unknown_function(x):
    return np.sort(x)


@refused(r"\.argsort")
def unknown_method(x):
    return x.argsort()


@refused("rand")
def random_numbers(x):
    return x + np.random.rand()


@refused("random")
def more_random_numbers(x):
    return x + random.random()


@refused("time")
def clock(x):
    return x + time.time()


@refused("print")
def output(x):
    print("x")


@refused("changing a list from outside the function")
def outside_list(x):
    LOG.append(1)


@refused("changing or reusing a list")
def list_in_a_loop(x):
    seen = []
    for i in range(len(x)):
        seen.append(x[i])


@refused("an iterator")
def iterator_twice(x):
    pairs = zip(x, x, strict=True)
    for a, b in pairs:
        x[0] += a * b
    for a, b in pairs:  # here
        x[0] += a * b


@refused("global LOG")
def global_statement(x):
    global LOG  # here
    LOG = []


@refused("try")
def handler(x):
    try:  # here
        return x[0]
    except IndexError:
        return 0


@refused("only one branch assigns")
def maybe_unbound(x):
    if x[0] > 0:
        y = [x, x]
    return y


@refused("depends on a condition")
def rank_from_data(x):
    y = x if x[0] > 0 else x[None]  # here
    return y


@refused("needs a scalar")
def truth_of_an_array(x):
    return 1 if x > 0 else 0


@refused("float128")
def long_doubles(x):
    return x.astype(np.longdouble)


@refused("NameError")
def misspelt(x):
    return x + undefined  # noqa: F821


@refused("cannot take `subok=`")
def unknown_option(x):
    return np.add(x, x, subok=False)


@refused("more than 128 bits")
def big_integers(x):
    for i in range(len(x)):
        x[i] = 2**200 % (i + 1)


@pytest.mark.parametrize(("function", "construct"), REFUSED)
def test_a_refusal_names_the_construct_and_its_line(function, construct):
    lines, first = inspect.getsourcelines(function)
    line = first + next((n for n, text in enumerate(lines) if text.endswith("# here\n")), len(lines) - 1)
    with pytest.raises(Unsupported, match=construct) as caught:
        state_of(function, "f32[N]")
    assert (caught.value.file, caught.value.line) == (__file__, line)
    assert not LOG


def test_python_cannot_go_through_a_long_array():
    with pytest.raises(Unsupported, match="unrolling more than 1024"):
        state_of(lambda x: list(x), "f32[1000000]")


def test_endless_recursion_is_refused():
    def forever(x):
        return forever(x + 1)

    with pytest.raises(Unsupported, match="nesting this deep"):
        state_of(forever, "f32[3]")


def without_source(text, **names):
    names["np"] = np
    exec(text, names)
    return names["f"]


def test_a_function_without_source():
    function = without_source(
        """
def f(x, y, alpha):
    y[1:] += np.float64(2) * x[:-1].astype(y.dtype) ** 2
    z = np.where(x > 0, np.exp(x) / x.shape[0], -alpha) + np.zeros_like(x)
    return np.concatenate([z, y]).sum(), np.maximum(z, 0) @ y, abs(1 - x[0]), np.add.reduce(x)
"""
    )
    agrees(state_of(function, "f32[N]", "f32[N]", 0.5), function, sample(4), sample(4, seed=1), 1.5)


@pytest.mark.parametrize(
    "line", ["return 1 if x[0] else 0", "return np.asarray(x)", "np.ones(3)[0] = x[0]", "range(len(x))"]
)
def test_a_traced_value_never_turns_concrete(line):
    with pytest.raises(Unsupported) as caught:
        state_of(without_source(f"def f(x):\n    y = x\n    {line}"), "f32[N]")
    assert caught.value.line == 3


def test_a_file_that_has_changed_is_not_believed(tmp_path):
    path, names = tmp_path / "model.py", {}
    path.write_text("def f(x):\n    return x + 1\n")
    exec(compile(path.read_text(), str(path), "exec"), names)
    path.write_text("def f(x):\n    return x - 1\n")
    agrees(state_of(names["f"], "f32[3]"), names["f"], sample(3))


def test_a_notebook_cell_has_source():
    """A cell's statements are compiled one by one, which gives other bytecode than the whole text does."""
    lines = ["import numpy as np\n", "def f(x):\n", "    for i in range(len(x)):\n", "        x[i] = np.exp(x[i])\n"]
    linecache.cache["<cell>"] = (0, None, lines, "<cell>")
    names = {"np": np}
    exec(compile("\n" + "".join(lines[1:]), "<cell>", "exec"), names)
    assert list(state_of(names["f"], "f32[N]").loops) == ["i"]


def test_lambdas_on_one_line():
    functions = [
        lambda x: x + 1 if x[0] else x,
        lambda x: x * 2 if x[0] else x,
        (lambda: lambda x: -x if x[0] else x)(),
    ]
    for function in functions:
        agrees(state_of(function, "f32[N]"), function, sample(3))


SOURCE = """
def helper(x, shift=1):
    return x + shift

def make(gain):
    def f(x):
        return helper(x) * gain * SCALE * settings.factor * weights[0] * table + abs(x)
    def change(value):
        nonlocal gain
        gain = value
    return f, change

f, change = make(2)
"""
CHANGES = [
    "SCALE = 3.5",
    "SCALE = 3.0",
    "change(4)",
    "settings.factor = 2",
    "weights[0] = 5",
    "table[1] = 9",
    "helper = lambda x: x",
    "helper.__defaults__ = (2,)",
    "helper.__code__ = (lambda x, shift: x).__code__",
    "abs = np.negative",
]


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_trace_knows_when_it_is_stale(tmp_path, change, has_source):
    path = tmp_path / "model.py"
    if has_source:
        path.write_text(SOURCE)
    names = {"np": np, "SCALE": 3, "settings": SimpleNamespace(factor=0.5), "weights": [2], "table": np.arange(3.0)}
    exec(compile(SOURCE, str(path), "exec"), names)
    traced = trace(names["f"], ("f32[3]",), {})
    agrees(traced.state, names["f"], sample(3))
    exec("unrelated = 1; settings.other = 2; weights = [2]", names)
    assert traced.guards.is_current()
    exec(change, names)
    assert not traced.guards.is_current()
