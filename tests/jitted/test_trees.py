"""Containers of arrays and numbers, as arguments and as results."""

import collections
import copy
import dataclasses
import enum
import functools
import pickle
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import polysched as ps
from polysched.testing import assert_agrees, interpret
from tests.support.tracing import sample, state_of

Mode = enum.Enum("Mode", "ON OFF")


class Pair(NamedTuple):
    first: object
    second: object = 2.0


@dataclasses.dataclass
class State:
    u: np.ndarray
    dt: float = 0.5
    label: str = "none"

    def __post_init__(self):
        self.twice = self.u * 2

    @property
    def rate(self):
        return 1 / self.dt

    def step(self):
        return dataclasses.replace(self, u=self.u + self.dt * self.twice * self.rate)


@dataclasses.dataclass(frozen=True, slots=True)
class Sealed:
    a: object
    rest: list = dataclasses.field(default_factory=list)


def same(found, expected):
    """Equal in types, keys and values."""
    if isinstance(expected, np.ndarray | np.generic | float):
        assert np.asarray(found).dtype == np.asarray(expected).dtype
        return np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    assert type(found) is type(expected)
    if isinstance(expected, Sealed):
        same((found.a, found.rest), (expected.a, expected.rest))
    elif isinstance(expected, State | SimpleNamespace):
        same(vars(found), vars(expected))
    elif isinstance(expected, dict):
        same(list(found.items()), list(expected.items()))
    elif isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            same(*pair)
    else:
        assert found == expected
    return None


def mixed_arguments(seed):
    a, b, c, d, e = (sample(5, seed=seed + n) for n in range(5))
    tree = {"pair": Pair(a, seed + 0.5), 3: [State(b, 0.25 + seed), (None, np.float32(seed))]}
    return (tree, Sealed(c), SimpleNamespace(x=d)), {"table": collections.OrderedDict(z=e, y=a), "axes": (0, 1)}


def test_every_kind_of_container_goes_in_and_comes_out(target):
    def mixed(tree, *rest, **named):
        pair, state = tree["pair"], tree[3][0]
        moved = collections.OrderedDict(named["table"])
        moved["sum"] = pair.first * pair.second + rest[0].a + rest[1].x
        return pair._replace(first=-pair.first), state.step(), Sealed(moved), {"axes": named["axes"], "all": tree[3]}

    jitted, modules = ps.jit(mixed, target=target), set()
    for seed in 0, 1, 2:
        args, kwargs = mixed_arguments(seed)
        same(jitted(*args, **kwargs), mixed(*args, **kwargs))
        modules.add(jitted.module(*args, **kwargs))
    (module,) = modules
    same(pickle.loads(pickle.dumps(module))(*args, **kwargs), mixed(*args, **kwargs))


def layer(x, w, b):
    return np.tanh(x @ w + b)


def network(x, parameters):
    for block in parameters["layers"]:
        x = layer(x, **block) * parameters["gain"]
    return {"activations": x}


def weights(depth, width=4):
    return {
        "layers": [{"w": sample(width, width, seed=n), "b": sample(width, seed=n)} for n in range(depth)],
        "gain": 2.0,
    }


def test_another_structure_traces_again_and_sizes_of_leaves_become_symbols():
    jitted = ps.jit(network, target="cpu")
    for depth, width in (1, 3), (2, 3), (1, 3), (1, 5):
        arguments = sample(2, width), weights(depth, width)
        same(jitted(*arguments), network(*arguments))
    assert jitted.module(sample(2, 7), weights(1, 7)) is jitted.module(*arguments)


@pytest.fixture(scope="module")
def schedule():
    specification = {"layers": [{"w": "f32[N,N]", "b": "f32[N]"}], "gain": 1.0}
    return ps.trace(network, "f32[2,N]", specification).auto("sim")


def test_leaves_may_be_specifications(schedule):
    arguments = sample(2, 4), weights(1)
    module = schedule.compile(target="sim")
    same(module(arguments[0], parameters=arguments[1]), network(*arguments))
    same(interpret(schedule, *arguments), network(*arguments))
    assert "parameters_layers_0_w" in module.source
    assert assert_agrees(schedule, network, sizes={"N": 3}) and assert_agrees(schedule, arguments=arguments)
    with pytest.raises(AssertionError, match=r"result\['activations'\]\[0, 0\]"):
        assert_agrees(schedule, lambda x, parameters: {"activations": x}, sizes={"N": 3})


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (weights(2), r"parameters\['layers'\] is a list of 2, but the program is compiled for a list of 1"),
        ({"layers": weights(1)["layers"]}, r"is a dict of \['layers'\], but"),
        (sample(4), "parameters is a value of type ndarray"),
        (weights(1) | {"gain": [2.0]}, "parameters_gain must be a number"),
    ],
)
def test_a_module_refuses_another_structure(schedule, parameters, message):
    with pytest.raises(ps.ArgumentError, match=message):
        schedule.compile(target="sim")(sample(2, 4), parameters)


def test_tuning_takes_trees(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYSCHED_TUNING_DIR", str(tmp_path))
    jitted, tree = ps.jit(lambda tree: Pair(tree["a"] * tree["k"]), target="cpu"), {"a": sample(9), "k": 3.0}
    ps.tune(jitted, tree, budget=0.01, progress=False)
    same(jitted(tree), Pair(tree["a"] * 3))
    assert "Tuned on cpu" in str(jitted.schedule(tree).notes)


def test_leaves_are_written_in_place_and_may_be_one_array(target):
    def descend(parameters, state, gradients):
        for name in parameters:
            parameters[name] -= state.dt * gradients[name]
        for _ in range(300):
            state.u += 1
        return parameters["b"] + state.u

    def arguments(is_shared):
        a = sample(3)
        return {"a": a, "b": a if is_shared else sample(3, seed=1)}, State(sample(3)), {"a": sample(3), "b": sample(3)}

    jitted = ps.jit(descend, target=target)
    for is_shared in False, True, False:
        ours, theirs = arguments(is_shared), arguments(is_shared)
        same((jitted(*ours), ours), (descend(*theirs), theirs))


def test_a_float_that_the_trace_needs_is_a_constant_and_the_others_stay_data():
    def scaled(x, settings):
        return x * settings["gain"] if settings["mode"] > 0 else x.sum()

    jitted, x = ps.jit(scaled, target="cpu"), sample(3)
    for gain, mode in (2.0, 1.0), (3.0, 1.0), (3.0, -1.0), (4.0, 1.0):
        same(jitted(x, {"gain": gain, "mode": mode}), scaled(x, {"gain": gain, "mode": mode}))
    schedule = jitted.schedule(x, {"gain": 2.0, "mode": 1.0})
    assert schedule is jitted.schedule(x, {"gain": 9.0, "mode": 1.0}) and "value of settings_mode," in schedule.notes[0]


def test_any_key_gives_a_safe_name_of_its_own():
    keys = "a b", "a_b", "*/\n#", "", 1.5, (1, 2), "é", -1, "²"
    tree = {key: sample(2, seed=n) for n, key in enumerate(keys)}

    def total(t, t_a_b):
        return sum(t.values()) + t_a_b

    same(ps.jit(total, target="sim")(tree, sample(2)), total(tree, sample(2)))


def test_keys_of_another_type_are_another_structure():
    jitted, x = ps.jit(lambda tree: [key * x for key, x in tree.items()], target="cpu"), np.arange(3)
    for key in 1, 1.0:
        same(jitted({key: x}), [key * x])


def test_an_attribute_that_no_kernel_could_take_may_stay_unread():
    state = SimpleNamespace(u=sample(3), names=np.array(["a", "b"]))
    same(ps.jit(lambda state: state.u + 1, target="cpu")(state), state.u + 1)


def test_a_leaf_that_is_not_aligned_is_copied():
    x = np.ones(3, "i1,f4")["f1"]
    same(ps.jit(lambda tree: tree[0] + 1, target="cpu")([x]), x + 1)


def test_an_object_of_any_class_may_be_made_and_used():
    class Running:
        def __init__(self, start):
            self.total, self.count = start, 1

        def add(self, x):
            self.total = self.total + x
            self.count += 1

    def mean(x):
        running = Running(x[0])
        for i in range(1, 3):
            running.add(x[i])
        return running.total / running.count

    same(interpret(state_of(mean, "f32[3,2]"), sample(3, 2)), mean(sample(3, 2)))


def changes(tree, step):
    tree["w"], tree["old"] = tree["w"] - step, tree["w"]
    state = tree["state"]
    state.dt += step
    state.u = state.u * state.dt
    tree["list"][0], tree["list"][1] = tree["list"][1], tree["list"][0]
    tree["list"][0].pop("gone", None)
    return state, tree["default"]["new"]


def changing():
    lists = [{"a": sample(2)}, {"a": sample(2, seed=1), "gone": Mode.ON}]
    state, default = State(sample(2)), collections.defaultdict(float, old=sample(2))
    state.label = np.random.default_rng
    return {"w": sample(2, seed=2), "old": sample(2, seed=3), "state": state, "list": lists, "default": default}


def test_the_callers_containers_change_as_in_python(target):
    jitted, ours, theirs = ps.jit(changes, target=target), changing(), changing()
    for step in 0.5, 0.25, 2.0:
        old, state, (first, second) = ours["w"], ours["state"], ours["list"]
        found = jitted(ours, step)
        same((found, ours), (changes(theirs, step), theirs))
        assert found[0] is state is ours["state"] and type(state.dt) is float and ours["old"] is old
        assert ours["list"][0] is second and ours["list"][1] is first


def test_a_program_changes_containers_too(tmp_path):
    schedule = ps.trace(changes, changing(), 1.0).auto("sim")
    module = schedule.compile(target="sim")
    for callee in module, functools.partial(interpret, schedule):
        ours, theirs = changing(), changing()
        same((callee(ours, step=0.5), ours), (changes(theirs, 0.5), theirs))
    assert assert_agrees(schedule, changes) and assert_agrees(schedule)
    with pytest.raises(AssertionError, match="differs from its function"):
        assert_agrees(schedule, lambda tree, step: changes(copy.deepcopy(tree), step))
    with pytest.raises(ps.Unsupported, match="changes a container"):
        module.export(tmp_path)


def test_a_container_that_changes_may_be_reached_in_one_way_only():
    outside = {"w": sample(2)}

    def function(a, b):
        a["w"] = a["w"] + 1
        return b["w"] + outside["w"]

    jitted, own = ps.jit(function, target="cpu"), {"w": sample(2)}
    same(jitted(own, dict(own)), sample(2) * 2)
    for arguments in (own, own), (outside, own):
        with pytest.raises(ps.ArgumentError, match="also reaches in another way"):
            jitted(*arguments)
        with pytest.raises(ps.ArgumentError, match="also reaches in another way"):
            jitted.module(own, dict(own))(*arguments)
    same((own, outside), ({"w": sample(2) + 1}, {"w": sample(2)}))


def test_a_change_that_data_decides_is_refused():
    def function(tree):
        if tree["w"][0] > 0:
            tree["w"] = -tree["w"]

    with pytest.raises(ps.Unsupported, match="changing or reusing a dict"):
        state_of(function, {"w": "f32[2]"})


def test_an_object_from_outside_is_not_returned_as_a_copy():
    outside = Sealed(sample(2))
    with pytest.raises(ps.Unsupported, match="returning a value of type Sealed"):
        state_of(lambda x: outside, "f32[2]")


def test_a_function_without_source_takes_and_makes_trees():
    function = eval("lambda tree: State(tree['state'].u * tree['state'].rate, tree['w'])", {"State": State})
    same(interpret(state_of(function, changing()), changing()), function(changing()))


def test_trees_are_copied_as_in_python():
    def function(state):
        twice = copy.deepcopy([state, state])
        twice[0].u += 1
        shallow = copy.copy(state)
        shallow.dt = 3.0
        shallow.twice[0] = 7
        return twice, shallow, dataclasses.asdict(state), dataclasses.astuple(state), state

    same(interpret(state_of(function, State(sample(2))), State(sample(2))), function(State(sample(2))))


def test_an_empty_container_may_be_filled():
    def function(x, state, seen, **options):
        state["count"] += 1
        state["moments"]["x"] = state["moments"].get("x", 0) + x * options.pop("rate")
        seen.append(x)

    jitted, ours, theirs = ps.jit(function, target="cpu"), {"count": 0, "moments": {}}, {"count": 0, "moments": {}}
    for x in sample(2), sample(2, seed=1):
        jitted(x, ours, seen := [], rate=0.5)
        function(x, theirs, [], rate=0.5)
        same(ours, theirs)
        assert len(seen) == 1 and seen[0] is x


@dataclasses.dataclass(frozen=True)
class Tally:
    x: np.ndarray

    def __post_init__(self):
        object.__setattr__(self, "norm", self.x @ self.x)

    @functools.cached_property
    def total(self):
        return self.x * 2


def test_a_cached_property_is_computed_once_and_a_frozen_dataclass_may_finish_itself():
    def function(tally):
        for i in range(2):
            tally.total[i] += tally.x[i]
        tally.x[:] += 1
        return tally.total + Tally(tally.x).norm

    jitted, ours, theirs = ps.jit(function, target="cpu"), Tally(sample(2)), Tally(sample(2))
    for _ in range(2):
        same((jitted(ours), vars(ours)), (function(theirs), vars(theirs)))


def test_a_word_in_capitals_in_a_tree_is_a_size_only_if_a_specification_uses_it():
    def function(x, options):
        return x * options["gain"] + options["n"] if options["mode"] == "SAME" else -x

    state = state_of(function, "f64[N]", {"mode": "SAME", "gain": 2.0, "n": "N"})
    same(interpret(state, np.ones(3), {"mode": "SAME", "gain": 3.0, "n": 3}), np.full(3, 6.0))


def test_is_tells_which_arguments_are_one_object():
    def pulls(bodies):
        return [sum(other.u - body.u + 1 for other in bodies if other is not body) for body in bodies]

    jitted, (a, b, c) = ps.jit(pulls, target="cpu"), (State(sample(3, seed=n)) for n in range(3))
    for bodies in [a, b, c], [a, b, a]:
        same(jitted(bodies), pulls(bodies))

    def product(x, y):
        return x * x if x is y else x * y + 1

    jitted, x = ps.jit(product, target="cpu"), sample(3)
    for y in x, x + 1:
        same(jitted(x, y), product(x, y))
    same(ps.jit(product, target="cpu")(x, x[:]), product(x, x[:]))
    for callee in jitted, jitted.module(x, x):
        with pytest.raises(ps.ArgumentError, match="compares arguments by `is`"):
            callee(x, x[:])


def test_a_deep_copy_shares_what_is_one_array_and_not_two_views():
    def function(tree):
        first, second = copy.deepcopy(tree)
        first += 1
        return second

    x = sample(3)
    for tree in [x, x], [x, x[:]]:
        same(ps.jit(function, target="cpu")(tree), function(tree))


def test_items_are_deleted_and_a_generator_expression_is_unpacked():
    def function(state):
        del state["old"], state["parts"][:1]
        state["signs"] = [*(part * sign for part in state["parts"] for sign in (1, -1))]

    ours, theirs = ({"old": 1.5, "parts": [sample(3), sample(2)]} for _ in range(2))
    ps.jit(function, target="cpu")(ours)
    function(theirs)
    same(ours, theirs)


def test_a_repeated_call_sees_each_way_in_which_leaves_overlap():
    def shift(views):
        views[0][:] = views[1] + views[2][:4]

    jitted = ps.jit(shift, target="cpu")
    for starts in [(0, 8, 16), (4, 8, 0), (8, 8, 0), (8, 16, 0), (16, 16, 0), (16, 4, 0), (0, 4, 0), (0, 8, 16)] * 2:
        ours, theirs = np.arange(40.0), np.arange(40.0)
        for function, memory in (jitted, ours), (shift, theirs):
            function([memory[start : start + length] for start, length in zip(starts, (4, 4, 12), strict=True)])
        same(ours, theirs)


def test_a_result_may_hold_a_ufunc():
    def layer(x):
        return {"weights": x * 2, "activation": np.tanh}

    same(ps.jit(layer, target="cpu")(sample(3)), layer(sample(3)))


@dataclasses.dataclass
class Fit:
    weights: np.ndarray
    loss: float


def clipped(gradients):
    norm = np.sqrt(sum((g * g).sum() for g in gradients))
    if norm > 3:
        gradients = [g * 3 / norm for g in gradients]
    return [g + 1 for g in gradients]


def best_fit(parts):
    best, now = Fit(parts[0] * 0, np.float64(np.inf)), {"w": parts[0], "b": [parts[1]]}
    for step in range(20):
        moved = {"w": now["w"] - 0.3, "b": [now["b"][0] + step]}
        now = moved if moved["w"].sum() > -9 else now
        fit = Fit(now["w"], np.abs(now["w"]).sum())
        if fit.loss < best.loss:
            best = fit
    return best.weights, best.loss, now["b"][0]


def written_through_the_choice(parts):
    other = [parts[0] * 2, parts[1] * 2]
    chosen = parts if parts[0].sum() > 5 else other
    chosen[0][0] = 7
    return other[0], parts[0] + 0


OUTSIDE = [np.arange(4.0), np.arange(3.0)]


def chosen_from_outside(parts):
    chosen = OUTSIDE if parts[0].sum() > 5 else parts
    return chosen[0] * 2, chosen[1] * 2


def changed_in_an_unrolled_loop(parts):
    kept, total = [parts[0]], 0
    for step in range(3):
        chosen = kept if step == 0 else [parts[0] * 2]
        kept.append(parts[0] + step)
        total = total + chosen[-1]
    return (total,)


@pytest.mark.parametrize(
    "function", [clipped, best_fit, written_through_the_choice, chosen_from_outside, changed_in_an_unrolled_loop]
)
def test_a_condition_chooses_a_tree(function, target):
    jitted = ps.jit(function, target=target)
    for scale in 0.1, 2:
        ours, theirs = ([np.arange(4.0) * scale, np.ones(3) * scale] for _ in range(2))
        for found, expected in zip([*jitted(ours), *ours], [*function(theirs), *theirs], strict=True):
            np.testing.assert_allclose(found, expected)


def changes_the_source(x):
    first = [x]
    chosen = first if x[0] > 0 else [-x]
    first[0] = x * 2
    return chosen[0]


def changes_the_choice(x):
    first = [x]
    chosen = first if x[0] > 0 else [-x]
    chosen[0] = x * 2
    return first[0]


def changes_it_in_the_next_iteration(x):
    first, chosen = [x], [-x]
    for i in range(len(x)):
        first[0] = first[0] + 1
        chosen = first if x[i] > 0 else chosen
    return chosen[0]


def asks_which(x):
    first = [x]
    return x if (first if x[0] > 0 else [-x]) is first else -x


@pytest.mark.parametrize(
    "function", [changes_the_source, changes_the_choice, changes_it_in_the_next_iteration, asks_which]
)
def test_what_would_show_that_a_chosen_container_is_a_copy_is_refused(function):
    with pytest.raises(ps.Unsupported, match=r"a condition or a loop|the loop changes"):
        ps.trace(function, "f64[N]")
