"""One refusal lists every obstacle. Each line below that is one ends in a comment with a word of its construct."""

import inspect
import logging
import pickle
import random
import re
import time

import numpy as np
import pytest

import polysched as ps
from polysched.frontend.python.interpreter import survey

TOTALS = np.zeros(4)
LOG = logging.getLogger(__name__)


def in_sequence(x):
    ranked = np.sort(x, None)  # sort
    gaps = np.diff(ranked) / len(ranked) + ranked.shape[0]
    order = gaps.argsort()  # argsort
    noise = np.random.normal(size=x.shape)  # normal
    print(f"{x.sum():.2f} of {order}")  # print
    return np.fft.ifft(gaps[order] + noise).real, x + 1  # ifft


def by_shape_and_dtype(x):
    ranked, noise = np.sort(x), np.random.rand(3, 3)  # sort, rand
    padded = np.pad(ranked, 1, mode="mean")  # pad
    size = np.linalg.norm(noise, "nuc")  # norm
    return np.sum(padded + size, colour=1)  # sum


def halvings(v):
    return 0 if v < 1 else 1 + halvings(v / 2)


def past_a_recursion(x):
    count = halvings(x.max())  # nesting
    return np.sort(x) * count  # sort


def on_one_line(x):
    return np.sort(x) * 2 + x - np.fft.fft(x) + np.linalg.eigvals(np.diag(x))  # sort, fft, eigvals


def shuffled(x):
    if isinstance(x, np.ndarray) and x.ndim == 1:
        np.random.shuffle(x)  # shuffle
    return np.partition(x, 2)  # partition


def in_helpers(x):
    first = shuffled(x)
    low, high = shuffled(first)[:2]
    assert (x > 0).all(), f"{x.min():.1f} is negative"
    started = time.time()  # time
    return [low, high, started]


def in_branches(x):
    if x[0] > 0:
        x[0] = 1
        y = np.unique(x)  # unique
    else:
        y = x * random.random()  # random
    if y[0] > 0 and np.unique(x).size:  # unique
        return np.fft.fft(y)  # fft
    elif y[1] > 0:
        raise ValueError("negative")
    z = np.argsort(y) if y.any() else np.percentile(x, 3)  # argsort, percentile
    return z


def carried_round_a_loop(x):
    previous, total = None, 0.0
    for i in range(len(x)):
        if previous is not None:
            total += np.abs(previous).sum()
        previous = np.unique(x)  # unique
        x[i] = total
    print(total)  # print
    return np.pad(x, 1, mode="mean")  # pad


def needs_unrolling(x):
    layers = [x, x * 2, x * 3]
    y = np.zeros_like(x)
    for i in range(3):
        y[:] += layers[i]
        y[:] = np.pad(y, 1, mode="mean")[1:-1]  # pad
        for j in range(len(x)):
            y[j] += np.linalg.norm(np.outer(x, x), "nuc")  # norm
    return np.sum(y, colour=1)  # sum


def loops_on_the_unknown(x):
    order = np.lexsort([x])  # lexsort
    found = []
    for i in order:
        while x[i] > order[0]:
            x[i] -= np.random.rand()  # rand
            if x[i] < 0:
                break
        found.append(x[i])
    peaks = [np.fft.fft(row) for row in order]  # fft
    return found[0], np.stack(found), peaks, sum(np.sort(row) for row in peaks)  # sort


def statements(x):
    global TOTALS  # global
    TOTALS = x
    try:  # try
        y = np.sort(x)  # sort
    except ValueError:
        y = x
    with open("file") as file:  # with
        file.write(y)
        x.tofile(file)  # tofile
    LOG.warning("done")  # logging
    return y


def lists_that_miss_a_change(x):
    print("start")  # print
    kept, named = [], {}
    for i in range(300):
        kept.insert(0, x[i % 8])  # list
        x[0] += 1
    named["ranked"] = np.unique(x)  # unique
    return np.concatenate([np.array(kept), named["ranked"]]) * kept[-1], max(kept)


def a_variable_with_no_one_value(x):
    print("start")  # print
    if x[0] > 0:
        x[0] = 1
        y = x[:2]
    else:
        y = x[:2, None]
    x[0] = y.sum()  # `y`
    x[1] = y.max()


def at_the_end(x):
    print("start")  # print
    y = x * 2
    chosen = x[1:] if x[0] > 0 else y[1:]  # chosen
    chosen[0] = 1
    return y


def marked(*functions):
    for function in functions:
        lines, start = inspect.getsourcelines(function)
        for number, line in enumerate(lines, start):
            if found := re.search(r"  # (.*)", line):
                yield from ((number, word) for word in found[1].split(", "))


def refusal_of(function, argument):
    with pytest.raises(ps.Unsupported) as caught:
        ps.trace(function, argument)
    return caught.value


@pytest.mark.parametrize("argument", [np.ones(8), "f64[N]"], ids=["fixed", "symbolic"])
@pytest.mark.parametrize(
    "functions",
    [
        [by_shape_and_dtype],
        [in_sequence], [on_one_line], [in_helpers, shuffled], [in_branches], [carried_round_a_loop], [needs_unrolling],
        [past_a_recursion],
        [loops_on_the_unknown], [statements], [lists_that_miss_a_change], [a_variable_with_no_one_value], [at_the_end],
    ],
    ids=lambda functions: functions[0].__name__,
)  # fmt: skip
def test_lists_each_obstacle_and_nothing_else(functions, argument):
    refusal, expected = refusal_of(functions[0], argument), list(marked(*functions))
    assert sorted(each.line for each in refusal.obstacles) == sorted(line for line, _ in expected), refusal
    for line, word in expected:
        assert any(each.line == line and word in each.construct for each in refusal.obstacles), refusal
    assert all(each.file == __file__ and each.hint for each in refusal.obstacles)


def test_the_error_has_the_fields_of_the_first_and_a_line_for_each():
    with pytest.raises(ps.Unsupported) as caught:
        ps.jit(in_sequence, target="sim")(np.ones(8))
    refusal = pickle.loads(pickle.dumps(caught.value))
    first, _, noise, printing, transform = refusal.obstacles
    assert (refusal.construct, refusal.line, refusal.hint) == ("a call of numpy.sort", first.line, first.hint)
    assert str(refusal).splitlines() == list(map(str, refusal.obstacles))
    assert first.hint.startswith("Sort outside")
    assert noise.hint.startswith("Draw the numbers outside")
    assert printing.hint.startswith("Remove it")
    assert transform.hint.startswith("Transform outside")


def test_a_numpy_integer_may_bound_a_later_loop():
    def counted(x, n):
        print(n)
        for i in range(n):
            x[i] = np.random.rand()

    with pytest.raises(ps.Unsupported) as caught:
        ps.trace(counted, "f32[8]", np.int64(3))
    assert [each.construct for each in caught.value.obstacles] == ["a call of print", "a call of numpy.random.rand"]


def test_outright_obstacles_in_a_nest_take_one_pass(monkeypatch):
    def noisy(x):
        for i in range(200):
            for j in range(200):
                x[i, j] += np.random.rand()
                x[i] = np.sort(x[i])
                print(i)

    passes, run = [], survey.Survey.run
    monkeypatch.setattr(survey.Survey, "run", lambda self, *args: passes.append(self) or run(self, *args))
    assert len(refusal_of(noisy, "f32[200,200]").obstacles) == 3
    (only,) = passes
    assert only.recorder.work < 1000
