"""A costly table is stored if it is read again and again, and a subscript's divisions leave the innermost loop."""

import numpy as np

import polysched as ps


def scheduled(function, *arrays):
    jitted = ps.jit(function, target="cpu")
    np.testing.assert_allclose(jitted(*arrays), function(*arrays), rtol=1e-12)
    return jitted.schedule(*arrays)


def test_a_table_that_every_row_reads_is_computed_once():
    def scaled(v, m):
        table = np.exp(v)
        return (2 * table)[None, :] * m

    random = np.random.default_rng(0)
    assert "table[" in str(scheduled(scaled, random.random(301), random.random((203, 301))))


def test_a_table_that_is_read_once_is_not_stored():
    def scaled(m):
        table = np.exp(m)
        return 2 * table + m

    assert "table[" not in str(scheduled(scaled, np.random.default_rng(0).random((203, 301))))


def test_repeats_run_along_memory():
    def stretched(v, w, x):
        return np.repeat(np.sin(v), 24) * np.tile(w, 40_001) * x

    random = np.random.default_rng(0)
    arrays = random.random(40_001), random.random(24), random.random(24 * 40_001)
    schedule = ps.trace(stretched, *(f"f64[{len(x)}]" for x in arrays)).auto(target="cpu")
    assert "//" not in str(schedule) and "%" not in str(schedule)
    np.testing.assert_allclose(schedule.compile(target="cpu")(*arrays), stretched(*arrays), rtol=1e-12)
