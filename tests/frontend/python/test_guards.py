"""Whatever a traced function reads from outside is watched, or refused, whether or not it has source."""

import dataclasses
import random

import numpy as np
import pytest

import polysched as ps
from polysched.errors import Unsupported
from polysched.frontend.trace import trace
from polysched.testing import interpret
from tests.support.outside import READS, define, restore_later
from tests.support.tracing import agrees, sample

X = sample(3, dtype=np.float64)


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    restore_later(monkeypatch)


@pytest.fixture(params=["source", "no source", "a helper without source"])
def function_of(request):
    """Makes `f(x)` with this body, in a module that has run `setup`. Returns the module."""

    def make(body, setup=""):
        names = define(setup, has_source=request.param == "source")
        define(f"def f(x):\n    {body}", names, has_source=request.param == "source")
        if request.param == "a helper without source":
            define("helper = f\ndef f(x):\n    return helper(x)", names)
        return names

    return make


def traced_rightly(function):
    traced = trace(function, (X,), {})
    agrees(traced.state, function, X)
    return traced


@pytest.mark.parametrize("read", READS, ids=lambda read: f"{read.setup}: {read.value}")
def test_a_trace_holds_until_what_it_read_changes(function_of, read):
    names = function_of(f"return x * ({read.value})", read.setup)
    before = traced_rightly(names["f"])
    settled = traced_rightly(names["f"])  # The first may have filled a cache.
    exec("unrelated = 1; os.environ['BIAS_'] = ''; del os.environ['BIAS_']", names)
    assert settled.guards.is_current()
    exec(read.change, names)
    assert not before.guards.is_current() and not settled.guards.is_current()
    traced_rightly(names["f"])


@pytest.mark.parametrize("read", [read for read in READS if "np." in read.setup], ids=lambda read: read.setup)
def test_a_trace_that_reads_arrays_at_each_call_is_right_while_it_holds(function_of, read):
    names = function_of(f"return x * ({read.value})", read.setup)
    traced = trace(names["f"], (X,), {}, specs=False)
    agrees(traced.state, names["f"], X)
    exec(read.change, names)
    if traced.guards.is_current():
        agrees(traced.state, names["f"], X)


@pytest.mark.parametrize("specs", [False, True])
@pytest.mark.parametrize(
    "body",
    ["G[0] += 1", "np.add(G, 1, out=G)", "np.add.at(G, [0], 1)", "H.value += 1", "D['a'] += 1", "D['b'].fill(1)"],
)
def test_an_array_from_outside_is_written_by_the_call_and_not_by_the_trace(function_of, body, specs):
    names = function_of(body, "G = np.zeros(1); H = Plain(G); D = {'a': G, 'b': G[:]}")
    state = trace(names["f"], (X,), {}, specs=specs).state
    assert names["G"] == 0
    interpret(state, X)
    assert names["G"] == 1 and names["H"].value is names["D"]["a"] is names["G"]


@pytest.mark.parametrize("seed", range(12))
def test_a_trace_that_claims_to_hold_is_right_after_any_changes(seed):
    """Helpers with and without source call one another, and each reads something else."""
    generator = random.Random(seed)
    modules = []
    for read in generator.sample(READS, 5):
        names = define(read.setup, has_source=generator.random() < 0.5)
        names["inner"] = modules[-1][0]["f"] if modules else np.positive
        define(f"def f(x):\n    return inner(x) + x * ({read.value})", names, has_source=generator.random() < 0.5)
        modules.append((names, read.change))
    function, traces = modules[-1][0]["f"], []
    for _ in range(10):
        for names, change in generator.sample(modules, generator.randrange(3)):
            exec(change, names)
        current = [traced for traced in traces if traced.guards.is_current()]
        for traced in current:
            agrees(traced.state, function, X)
        traces += [] if current else [traced_rightly(function)]
    assert len(traces) > 1


NOISY = """
class Noisy:
    count = 0
    @property
    def noise(self):
        return random.random()
    def __float__(self):
        return time.time()
    def __getitem__(self, at):
        self.count += 1
        return self.count
    def __call__(self, *args):
        return np.random.rand()
"""


@pytest.mark.parametrize(
    ("setup", "body"),
    [
        ("", "return x + np.random.normal(size=3)"),
        ("G = np.random.default_rng(0)", "return x + G.normal()"),
        ("G = [np.random.default_rng(0).normal]", "return x + G[0]()"),
        ("G = functools.partial(np.random.uniform, 0)", "return x + G(1)"),
        ("", "return x + random.random()"),
        ("", "return x + random.gauss(0, 1)"),
        ("", "import random\n    return x + random.random()"),
        ("", "from numpy.random import rand\n    return x + rand()"),
        ("", "return x + time.perf_counter()"),
        ("import datetime", "return x + datetime.datetime.now().second"),
        ("", "return x + np.datetime64('now').astype(int)"),
        ("", "return x + os.getpid()"),
        ("", "return x + len(open(os.devnull).read())"),
        ("", "print('called')"),
        ("G = np.zeros(1, object)", "np.add.at(G, [0], 1)"),
        ("", "return x + globals()['K']"),
        ("", "return x + eval('K')"),
        ("import itertools; G = itertools.count()", "return x + next(G)"),
        ("import ctypes; G = (ctypes.c_float * 3)(1, 2, 3)", "return x + np.array(G)"),
        ("G = functools.singledispatch(lambda v: random.random())", "return x + G(1)"),
        ("G = iter([1, 2])", "return x + sum(G)"),
        ("G = [iter([1, 2])]", "return x + np.fromiter(iter=G[0], dtype=float, count=1)"),
        ("G = np.frompyfunc(lambda v: random.random(), 1, 1)", "return x + G(1)"),
        ("G = np.vectorize(lambda v: random.random())", "return x + G(1)"),
        (NOISY + "G = Noisy()", "return x + G.noise"),
        (NOISY + "G = Noisy()", "return x + float(G)"),
        (NOISY + "G = Noisy()", "return x + G[0]"),
        (NOISY + "G = Noisy()", "return x + max([1, 2], key=G)"),
        ("def G():\n try: return random.random()\n except Exception: return 0", "return x + G()"),
        ("", "try: return x * float(x[0])\n    except Exception: return x"),
    ],
)
def test_what_cannot_be_guarded_is_refused(function_of, setup, body, capsys):
    with pytest.raises(Unsupported):
        trace(function_of(body, setup)["f"], (X,), {})
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("setup", "body", "state"),
    [
        ("G = []", "G.append(1)", "len(G)"),
        ("G = {'a': [0]}", "G['a'][0] += 1", "G['a'][0]"),
        ("G = set()", "G.add(1)", "len(G)"),
        ("G = collections.deque()", "G.append(1)", "len(G)"),
        ("G = collections.deque()", "g = G; g += [1]", "len(G)"),
        ("G = bytearray(1)", "G[0] = 1", "G[0]"),
        ("G = np.zeros(1, '>f8')", "G[0] += 1", "G[0]"),
        ("G = np.zeros(1, '>f8')", "np.add(G, 1, out=G)", "G[0]"),
        ("G = Plain(0)", "G.value += 1", "G.value"),
        ("G = Plain(0)", "setattr(G, 'value', 1)", "G.value"),
        ("G = 0", "global G; G += 1", "G"),
        ("", "os.environ['BIAS'] = '1'", "'BIAS' in os.environ"),
    ],
)
def test_a_change_to_the_outside_is_refused_and_not_made(function_of, setup, body, state):
    names = function_of(body, setup)
    with pytest.raises(Unsupported):
        trace(names["f"], (X,), {})
    assert not eval(state, names)


@pytest.mark.parametrize(
    "question",
    [
        "isinstance(x, np.ndarray)",
        "isinstance(x[0], (float, Plain))",
        "isinstance(x[0], np.ndarray)",
        "type(x) is np.ndarray",
        "type(x.sum()) == np.float64",
        "np.isscalar(x[0])",
        "np.isscalar(x)",
        "hasattr(x, 'shape')",
        "hasattr(x, 'storage')",
        "getattr(x, 'ndim', 0) == 1",
        "isinstance(G, Plain) and type(G) is Computed and issubclass(type(G), Plain)",
        "isinstance(Plain, type) and callable(Plain) and not callable(G)",
        "G.__class__ is Computed",
    ],
)
def test_a_question_about_a_type_gets_pythons_answer(function_of, question):
    body = "return x * (2 if ask() else 3)" if "x" not in question else f"return x * (2 if {question} else 3)"
    traced_rightly(function_of(body, f"G = Computed()\ndef ask(): return {question}")["f"])


@pytest.mark.parametrize(
    "body",
    [
        "w = np.array([3.0, 1, 2]); w.sort(); w /= w.sum(); return x * w",
        "return sum(w * x[n] for n, w in enumerate(np.linalg.inv(np.eye(3) * 2)[0]))",
        "with np.errstate(all='ignore'): return np.log(abs(x))",
        "import math; from numpy import exp; return exp(x) * math.pi",
        "pair = Pair(x, 2); return pair.first * pair.second",
        "return x * Plain(3).get() + Data(x).value",
        "seen = []; add(seen, x); add(seen, -x); return np.stack(seen)",
        "return functools.reduce(operator.add, map(functools.partial(np.multiply, x), [1, 2]))",
        "return {'a': x.astype(np.float32), 'b': [x.dtype == np.float64, np.finfo(x.dtype).eps]}['a']",
        "y = x.copy(); y[np.s_[1:]] = 0; return y",
    ],
)
def test_plain_python_runs_where_there_is_no_source(body):
    text = f"def add(items, item): items.append(item)\ndef f(x):\n    {body}"
    traced_rightly(define(text, has_source=False)["f"])


def test_a_helper_without_source_may_fill_a_list_but_not_in_a_traced_loop():
    names = define("def add(items, item): items.append(item)", has_source=False)
    define("def f(x):\n    seen = []\n    add(seen, x)\n    add(seen, -x)\n    return np.stack(seen)", names)
    traced_rightly(names["f"])
    define("def f(x):\n    seen = []\n    for v in x:\n        add(seen, v)\n    return len(seen)", names)
    with pytest.raises(Unsupported, match="changing or reusing a list"):
        trace(names["f"], ("f64[N]",), {})


def test_a_list_that_holds_an_object_is_still_itself_after_a_built_in_has_passed_it_on():
    text = """
def f(x):
    inner = [G]
    outer = list(zip([inner], [1]))
    inner.append(G)
    later = enumerate(inner)
    inner.append(G)
    return x * len(outer[0][0]) * (outer[0][0][1] is G) + len(list(later))
"""
    traced_rightly(define(f"G = Plain(){text}")["f"])


def test_a_property_may_fill_a_cache_of_its_own():
    text = """
class Cached:
    cache = {}
    @property
    def value(self):
        if not self.cache:
            self.cache["value"] = 3
        return self.cache["value"]
G = Cached()
def f(x):
    return x * G.value
"""
    traced_rightly(define(text)["f"])


def test_a_class_test_that_nothing_can_answer_is_refused():
    for body in "return x.__class__ is np.ndarray", "match x:\n        case np.ndarray(): return 1":
        with pytest.raises(Unsupported, match="whose source cannot be read"):
            trace(define(f"def f(x):\n    {body}", has_source=False)["f"], (X,), {})


def test_a_function_without_source_knows_an_argument_for_the_array_that_it_is():
    table = np.arange(4.0)
    function = eval("lambda x: x * (2 if x is TABLE else 3)", {"TABLE": table})
    jitted = ps.jit(function, target="sim")
    for x in table.copy(), table, table.copy():
        np.testing.assert_array_equal(jitted(x), function(x))


def test_a_function_without_source_cannot_read_past_a_view():
    function = eval("lambda x: x + TAIL.base[0]", {"TAIL": np.arange(4.0)[1:]})
    with pytest.raises(ps.Error):
        ps.jit(function, target="sim")(np.ones(3))


def test_a_list_argument_may_hold_itself():
    factors = [2]
    factors.append(factors)
    assert ps.jit(lambda x, items: x * items[0], target="sim")(np.ones(2), factors).tolist() == [2, 2]


def test_a_function_without_source_may_make_a_frozen_dataclass():
    @dataclasses.dataclass(frozen=True)
    class Line:
        slope: float
        offset: float = 1.0

    function = eval("lambda x: (line := Line(x * 2)).slope + line.offset", {"Line": Line})
    assert ps.jit(function, target="cpu")(np.arange(3.0)).tolist() == [1, 3, 5]
