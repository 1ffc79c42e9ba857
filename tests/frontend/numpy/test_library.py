"""Each function that the tracer knows, beside the real one: values, types, layout, view or copy, and writeability.

A row is a function of some of the `INPUTS`, by name. It is run on several dtypes and on several layouts in memory.
"""

import cmath
import contextlib
import inspect
import itertools
import math
import operator
import random
import warnings

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import polysched as ps
from polysched.frontend.trace import trace
from polysched.frontend.tracing.handlers import HANDLERS, handler_of
from polysched.frontend.tracing.tracers import AS_INDEX, SPLIT_ARRAYS, SPLIT_NUMBERS, WITHOUT_DATA
from polysched.model.dtypes import is_float
from polysched.testing import interpret
from tests.support.tracing import agrees, all_symbolic, check, sample, state_of

# The shape of each input, and its dtype unless that is the one under test. Indices lie from -2 to 1.
INPUTS = {
    "a": ((2, 3, 2), None), "b": ((2, 3, 2), None), "m": ((2, 3), None), "n": ((2, 3), None), "q": ((3, 3), None),
    "v": ((3,), None), "w": ((4,), None), "z": ((), None), "e": ((0, 3), None), "u": ((2, 1, 3), None),
    "i": ((3,), np.int64), "j": ((2, 3), np.int64), "k": ((2, 3, 2), np.int64), "c": ((2, 3), np.bool_),
    "f": ((3,), np.float32), "s": ((2, 3, 2, 2), None),
}  # fmt: skip
STEPS = np.array([-1.0, 0.5, 0.5, 3.0])


def regular(q):
    """Matrices that are far from singular, and whose pivots lie on the other diagonal."""
    return np.clip(np.nan_to_num(q), 0, 1) + np.eye(q.shape[-1], dtype=np.uint8)[::-1] * 4


# These give NumPy's bits.
EXACT = [
    # Elementwise
    lambda a, b: (a + b, a - b, a * b, a / b),
    lambda m, n: (m // n, m % n, m**2, -m, +m, abs(m), *divmod(m, n)),
    lambda m, n: (m < n, m <= n, m > n, m >= n, m == n, m != n),
    lambda j, c: (j << 2, j >> 1, j & 5, j | c, j ^ 3, ~j),
    lambda a, m: (np.maximum(a, m[..., None]), np.minimum(a.T, m.T)),
    lambda m, v: np.subtract.outer(m, v),
    lambda m, i: (np.delete(m, 1, 1), np.delete(m, i[0], 0), np.delete(m, [0, 2], 1), np.delete(m, 3)),
    lambda m, v, i: (np.insert(m, 1, v, 0), np.insert(m, i, 1, 1), np.insert(m, 2, v)),
    lambda m, q, v: (np.block([[m], [q]]), np.block([v, v]), np.diagflat(m), np.ediff1d(m)),
    lambda m, n, c: (np.choose(c, [m, n]), c.choose([m, n]), np.isin(m, n[0]), np.fix(m)),
    lambda m, v, i: (np.put(m, i, v), m.put(0, v[1]), m.flat[1:4], m.flat[i], np.resize(m, (3, 3))),
    lambda a, v: (np.atleast_3d(v), np.rollaxis(a, 2), np.matrix_transpose(a), np.linalg.matrix_transpose(a)),
    lambda a, m: (np.dsplit(a, 2), np.iterable(m), np.ndarray(m.shape).shape),
    lambda m: (np.triu_indices(3), np.tril_indices(2), np.triu_indices_from(m), np.tril_indices_from(m, 1)),
    lambda i: (np.ravel_multi_index((i % 2, i % 3), (2, 3)), list(itertools.repeat(i[0], 2))),
    lambda i: (math.gcd(i[0], 6), math.lcm(i[0], 4), math.isqrt(i[1] + 9), math.isclose(i[0], i[1])),
    lambda i: (math.modf(i[0] / 4), math.frexp(i[1])),
    lambda m: (np.nanargmax(np.nan_to_num(m), 1), np.nanargmin(np.nan_to_num(m)), np.maximum.reduceat(m, [0, 2], 1)),
    lambda w: as_strided(w.copy(), (3, 2), w.copy().strides * 2),
    lambda m, n, c: (np.where(c, m, n), np.where(c[0, 0], m, 0), np.where(c[0, 0], m[0, 0], 1)),
    lambda m, n, c: np.select([c, m > n], [m, n], 1),
    lambda m, c: np.select([c[0, 0]], [m[0, 0]]),
    lambda m, n: (np.clip(m, 0, 1), m.clip(n, None), np.clip(m, 2, n), np.clip(m[0, 0], 0, 1)),
    lambda m, z: (np.round(m), np.around(m, 1), m.round(2), z.round(1)),
    lambda f: (np.round(f * 50, -1), *[np.round(f.astype(float) / 1e22, n) for n in (23, 25, 27, 29)]),
    lambda a: (np.round(a, 1), np.round(a), np.round(a.swapaxes(0, 1), 1)),
    lambda m: np.round(m, 5),
    lambda m: np.round(m, 25),
    lambda m, z: (np.nan_to_num(m), np.nan_to_num(z), np.nan_to_num(m, nan=1, posinf=2, neginf=3)),
    lambda m, n: (np.isclose(m, n, 0.5), np.isclose(m, m, equal_nan=True), np.isclose(1.5, m, atol=1)),
    lambda m, n: (np.allclose(m, n), np.allclose(m, m), np.array_equal(m, n), np.array_equal(m, m)),
    lambda f: (np.isclose(0.1, f * 0 + 0.1, 0, 0), np.isclose(f * 0 + 0.1, 0.1, 0, 0), np.isclose(1, 2, f[0])),
    lambda m, z: (np.isposinf(m), np.isneginf(m), np.isposinf(z)),
    lambda m, z: (m.astype(float), np.astype(m, bool), z.astype(float), m[0, 0].astype(float)),
    lambda m: (m.astype(m.dtype, copy=False), m.astype(m.dtype, "C", copy=False), m.astype(float, order="F")),
    lambda v: (np.complex64(v), np.complex128(v[0]), cmath.isclose(complex(v[0], 1), v[1] + 1j)),
    lambda v: [g(complex(v[0], v[1])) for g in (cmath.isfinite, cmath.isinf, cmath.isnan)],
    lambda m, v: (with_attribute(m.copy(), "shape", (3, 2)), with_attribute(m, "flat", v)),
    lambda m: (np.imag(m), m.imag, np.iscomplex(m), np.isreal(m), np.iscomplexobj(m), np.isrealobj(m)),
    lambda v, w: with_attribute(with_attribute(np.zeros(3, complex), "real", v), "imag", w[1:]),
    lambda i, f: (i.copy().view(np.uint8), f.copy().view(np.int32)),
    lambda v, c: (np.nonzero(v), v.nonzero(), np.flatnonzero(c), np.argwhere(v), np.extract(c[0], v)),
    lambda v, c: (np.compress(c[0], v), v.compress(c[1]), v[c[0]][::-1].copy()),
    lambda m: (np.real(m), m.real, m.conj(), m.conjugate()),
    lambda j: (np.int8(j), np.int16(j), np.int32(j), np.int64(j), np.bool_(j), np.float16(j), np.float32(j)),
    lambda c: (np.uint8(c), np.uint16(c), np.uint32(c), np.uint64(c), np.float64(c), ml_dtypes.bfloat16(c[0, 0])),
    # Writes
    lambda m, n: (np.copyto(m, n, where=n > 0), n.fill(2)),
    lambda q: (np.add(q, q.T, out=q), np.negative(q[::-1], out=q)),
    lambda w: (np.add(w[:-1], w[1:], out=w[1:]), np.copyto(w[::-1], w)),
    lambda w: np.divmod(w, w[::-1], out=(w, w.copy())),
    lambda q: (np.concatenate([(r := +q)[1:], r[:1]], out=r), np.stack([(r := +q)[2], r[0], r[1]], out=r)),
    lambda q: np.clip(q.T, q[0], 2, out=q),
    lambda q, v: np.outer(q[0], v, out=q),
    lambda m, n, c: np.putmask(m, c, n),
    lambda q, m, v: (np.fill_diagonal(q, v), np.fill_diagonal(m, 1)),
    lambda q: np.fill_diagonal(q, q[0, ::-1]),
    lambda m, j, n: np.put_along_axis(m, j, n, 1),
    lambda w, j, m: (np.add.at(copy := w.copy(), j, m.copy()), np.maximum.at(copy, j[0], copy[:3]), copy),
    lambda m, n, i: assigned(m, (slice(None), i), n),
    lambda w, j, m: assigned(w, j, m),
    lambda m, j, a: assigned(m[:, :2], j, a),
    lambda m, j, a: assigned(m, (slice(None), j), a.transpose(2, 0, 1)),
    lambda q, i, j, m: assigned(q, (i, j), m),
    lambda w, q: (assigned(w, slice(2), w[::2]), assigned(q, (slice(None), 1), q[1]), assigned(q, 2, q[:, 2])),
    lambda w, i: assigned(w, i, w[1:]),
    lambda m, c: assigned(m, c, m[c] * m[c]),
    lambda m, n: updated(m, n),
    lambda j, k: updated_bits(j, k),
    # Subscripts
    lambda a: (a[1], a[:, ::-1], a[..., None, 0], a[1, 2, 0], a[1, 2, 0, ...], a[:, 5:], a[()]),
    lambda z: (z[()], z[...], z[None], z[()][...], z[()][None]),
    lambda m, i: (m[i], m[:, i], m[i, i], m[0, i], m[:, [2, 0]], m[..., i, None], m[None, :, i]),
    lambda a, i: (a[i], a[:, i], a[:, :, i], a[i, :, i], a[:, i, i], a[0, :, i]),
    lambda a, j: (a[j], a[:, j], a[j, :, 0], a[:1, j, :1]),
    lambda v, j, k: (v[j], v[k]),
    lambda a, i, j: (a[j, i], a[i[:, None], i], a[:, j, j]),
    lambda a, i: (a[i[0]] * 2, a[:, i[0, ...]], a[i[0], i[1], i[2]]),
    lambda a: (a[:, np.arange(2)], a[np.arange(2), :, np.arange(2)], a[:, range(2)]),
    lambda m, i: m[np.ix_(i, i)],
    lambda i: np.ix_(i, i),
    lambda a, i, j: (np.take(a, i, 1), a.take(j, 0), a.take(j), a.take(1, 2), a.take(1), a.take(i[0], 0)),
    lambda a, k: (np.take_along_axis(a, k, 1), np.take_along_axis(a, k[:1], 2), np.take_along_axis(a, k[:, :1], 0)),
    lambda j: (*np.unravel_index(j[0, 0] + 2, (2, 2)), *np.unravel_index(j + 2, (4,))),
    lambda q: (q[np.diag_indices(3)], q[np.diag_indices_from(q)]),
    lambda m, c: (m[c].max(initial=0), len(m[c]), m[:, c[0]].any(1), m[c].size),
    # Views
    lambda a, z: (a.T, a.mT, np.transpose(a, (1, 0, 2)), a.transpose(2, 0, 1), z.T, z[()].T, np.transpose(z[()])),
    lambda a: (np.swapaxes(a, 0, 1), a.swapaxes(1, 2), np.moveaxis(a, 0, -1), np.moveaxis(a, (0, 1), (2, 0))),
    lambda u, z: (np.squeeze(u), u.squeeze(1), u[:1, :, :1].squeeze(), z.squeeze(), np.squeeze(z[()])),
    lambda m, z: (np.expand_dims(m, 1), np.expand_dims(z, (0, 1)), np.atleast_1d(z), np.atleast_2d(m[0])),
    lambda a, z: (np.flip(a), np.flip(a, 1), np.flipud(a), np.fliplr(a), np.flip(z)),
    lambda a: (np.rot90(a), np.rot90(a, 2, (1, 2)), np.rot90(a, -1), np.rot90(a, 4)),
    lambda m, z: (np.broadcast_to(m, (2, 2, 3)), np.broadcast_to(m, m.shape), np.broadcast_to(z, ())),
    lambda m, n: np.broadcast_arrays(m, n),
    lambda a, q: (np.diagonal(a, 1), a.diagonal(0, 2, 1), np.diag(q), np.diag(q, -1), np.diag(q, 5)),
    lambda m: (sliding_window_view(m, 2, 1), sliding_window_view(m, (2, 2)), sliding_window_view(m, 2, 1) * 2),
    lambda a: (*np.split(a, 2), *np.split(a, [1, 5], 1), *np.array_split(a, 2, 1), *np.hsplit(a, 3), *np.vsplit(a, 2)),
    lambda a: (a.reshape(6, 2), np.reshape(a, (2, 6)), a.reshape(3, 4), a.reshape(-1), a.reshape((*a.shape, 1))),
    lambda a: (a.reshape(6, 2, order="F"), a.reshape((4, 3), order="F")),
    lambda a: (a[:, :2].reshape(2, 4), a[:, :2].reshape(4, 2)),
    lambda a: (a.ravel(), np.ravel(a, "F"), a[0].ravel(), a[:, 0, 0].ravel(), a[:1, :1, :1].ravel()),
    lambda a, z: (a.flatten(), a.flatten("F"), z.flatten(), z.ravel(), z.reshape(()), z[()].reshape(())),
    lambda e, z: (e.reshape(3, 0), e.ravel(), e.T.copy(), z[None].reshape(()), np.reshape(z[()], ())),
    lambda a: (np.shape(a), np.size(a), np.size(a, 1), np.ndim(a), a.shape, a.size, a.nbytes, a.itemsize, len(a)),
    # New arrays
    lambda m: (np.zeros(m.shape), np.ones(m.shape, m.dtype, "F"), np.full((2, 2, 3), m), np.full((), m[0, 0])),
    lambda a: (np.zeros_like(a), np.ones_like(a, bool), np.full_like(a, 2), np.ones_like(a, shape=(3, 2, 2))),
    lambda a: (np.ones_like(a, shape=(3, 2)), np.zeros_like(a, order="C"), np.zeros_like(a[0, 0, 0])),
    lambda u: (np.ones_like(u), np.ones_like(u.copy(), shape=(2, 2, 2)), np.ones_like(u.copy("F"), shape=(2, 2, 2))),
    lambda a: (assigned(np.empty_like(a), ..., 1), assigned(np.empty(a.shape, order="F"), ..., a)),
    lambda a: (np.array(a), np.array(a, order="C"), np.array(a, float), np.copy(a), a.copy(), a.copy("K")),
    lambda a: (np.asarray(a), np.asanyarray(a)),
    lambda a: (np.asarray(a, order="F"), np.ascontiguousarray(a), np.asfortranarray(a)),
    lambda z: (np.array(z[()]), np.asarray(z[()]), np.copy(z[()]), z[()].copy(), z.copy(), np.ascontiguousarray(z)),
    lambda m, n: (np.array([m, n]), np.asarray((m, n)), np.array([m, n], order="F"), np.negative([m, n])),
    lambda v: (np.array([v[0], 1]), np.array([v[0], 0.5]), np.array([[v[0]], [v[1]]], float)),
    lambda a, m: (np.array([+row for row in a]), np.stack(a), np.stack(a, 2), np.array([m for _ in range(9)])),
    lambda v: (np.arange(len(v)), np.arange(5, len(v), -1), np.arange(len(v), dtype=v.dtype), np.arange(0, 1, 0.3)),
    lambda v: (np.arange(np.int8(1), np.int8(4)), np.arange(np.float32(0.1), 2, np.float32(0.3)), np.arange(1, 0, 0.5)),
    lambda v: (np.arange(0.1, 3, 0.7, np.float16), np.arange(2**24 + 1, 2**24 + 3 * len(v), dtype=np.float32)),
    lambda v: (np.arange(5.0), np.arange(0.3, 1.5, 1.1, np.float32), np.arange(0, 1, np.inf), np.arange(np.uint64(3))),
    lambda f: (np.array([f[0], 2**60 + 1, 0.5], np.int64), np.isneginf([f[0]]), np.asarray(f, order="k")),
    lambda v: (np.concatenate([v, 1.5], None), np.concatenate([v, 1], None), np.append(v, 1.5)),
    lambda v: (np.linspace(v[0], v[1], 7), np.linspace(0.1, v[2], 3, False), np.linspace(v[0], 1, 1)),
    lambda v: (np.linspace(0, 1, len(v), dtype=np.float32), np.linspace(0, 1, 0), np.linspace(0, 1e-323, 9)),
    lambda v: (np.eye(len(v)), np.eye(2, 3, 1, v.dtype), np.tri(3, 2, -1), np.identity(2, v.dtype)),
    lambda m: (np.indices(m.shape), np.mgrid[: len(m), 1:4], *np.ogrid[: len(m), 1:4], np.mgrid[: len(m)]),
    lambda v, m: (*np.meshgrid(v, m), *np.meshgrid(v, v, m[0], indexing="ij"), *np.meshgrid(v)),
    lambda m: np.fromfunction(lambda row, column: row * 2 + column, m.shape),
    # Rearranging
    lambda a, b: (np.concatenate([a, b]), np.concatenate([a, b], 2), np.concatenate([a, b], None), np.concatenate(a)),
    lambda a, b: (np.concatenate([a[:1], b]), np.concatenate([a[:1], b[:1]]), np.concatenate([a[:, :1], b[:, :1]], 1)),
    lambda m, e, f: (np.concatenate([m, e]), np.concatenate([m, f[None]]), np.concatenate([m], dtype=float)),
    lambda m, n: (np.stack([m, n]), np.stack([m, n], 1), np.stack([m, n], -1), np.stack([m[0, 0], 2])),
    lambda m, n, v: (np.hstack([m, n]), np.hstack([v, 1]), np.vstack([m, v]), np.vstack([v, v]), np.dstack([m, n])),
    lambda m, v: (np.column_stack([m.T, v]), np.column_stack([v, v]), np.dstack([v, v]), np.append(m, v)),
    lambda m, n, v: (np.r_[v, 1, v], np.r_[m, n], np.c_[m, n], np.c_[v, v], np.r_[v, 0.5], np.append(m, n, 0)),
    lambda m, a: (np.pad(m, 1), np.pad(a, ((0, 1), (0, 0), (1, 0)))),
    lambda m: (np.pad(m, (1, 0), constant_values=2), np.pad(m, 0)),
    lambda m: (np.pad(m, 1, "edge"), np.pad(m, 1, "wrap"), np.pad(m, 1, "reflect"), np.pad(m, (2, 0), "symmetric")),
    lambda m, v: (np.pad(m[:1], 1), np.pad(m[:, :1], 1), np.pad(m, ((1,), (2,))), np.pad(v, 1, constant_values=1.5)),
    lambda a, e: (np.roll(a, 1), np.roll(a, -4, 1), np.roll(a, (1, 2), (0, 1)), np.roll(a, 0, 0), np.roll(e, 1, 0)),
    lambda m, z: (np.repeat(m, 2), m.repeat(2, 0), m.repeat(1, 1), np.repeat(m, 0, 1), np.repeat(z, 2)),
    lambda m: (np.tile(m, 2), np.tile(m, (2, 1)), np.tile(m, (2, 1, 1))),
    lambda m, z: (np.tile(m, 1), np.tile(m, (1, 1, 1)), np.tile(z, 2)),
    lambda a, q, v: (np.tril(a), np.triu(a, 1), np.tril(q, -1), np.tril(a[:, :1]), np.diag(v), np.diag(v, -1)),
    lambda a: (np.diff(a), np.diff(a, 2, 1), np.diff(a, 0), np.diff(a, axis=0, prepend=0), np.diff(a, append=a)),
    # Reductions that do not round
    lambda a: (np.max(a), np.amax(a, 0), a.max(1), np.min(a, (0, 2)), np.amin(a, 2), a.min(1, keepdims=True)),
    lambda a: (np.any(a), a.any(1), np.all(a, 0), a.all(), np.count_nonzero(a, 1), np.logical_xor.reduce(a, 2)),
    lambda a: (np.argmax(a), a.argmax(1), np.argmin(a, 0), a.argmin(2, keepdims=True)),
    lambda a: np.ptp(a, 1),
    lambda a: (np.nanmax(a), np.nanmax(a, 1), np.nanmin(a, 0), np.nanmin(a, 2, keepdims=True)),
    lambda a: (np.maximum.accumulate(a, 1), np.minimum.reduce(a)),
    lambda a: (np.median(a, 0), np.median(a, 1), np.median(a, 2, keepdims=True)),
    lambda a: (np.median(a), np.median(a, (0, 2)), np.median(a, (1,))),
    # Analysis
    lambda v, m: (np.polyval(v, m), np.polyval([1, 2], m)),
    lambda v, z: (np.polyval(v, z), np.polyval(v, 0.5), np.polyval(v[:0], z)),
    lambda m: (*np.gradient(m), np.gradient(m, 0.3, axis=1), *np.gradient(m, np.float64(0.3), 2)),
    lambda m, n, f: (np.cross(m, n), np.cross(m, f), np.cross(m.T, n.T, axis=0), np.cross(f, m[0])),
    lambda u, m: np.cross(u, m),
    lambda m, v, z: (np.kron(m, v), np.kron(m, m), np.kron(z, m), np.kron(z, z), np.kron(m[:1, :1], m)),
    lambda m, v: (np.outer(m, v), np.dot(m, 2), np.dot(m[0, 0], m), np.inner(m, m[0, 0]), np.tensordot(m, v, 0)),
    lambda m, w: (np.interp(m, STEPS, w), np.interp(m[0, 0], STEPS, w, 7, 8), np.interp(m, [1], w[:1])),
    lambda m: (np.searchsorted(STEPS, m), STEPS.searchsorted(m, "right"), np.searchsorted(STEPS, m[0, 0])),
    lambda m: (np.searchsorted(STEPS[:0], m), np.searchsorted([0, np.inf, np.nan], m, "right")),
    lambda m: (np.digitize(m, STEPS), np.digitize(m, STEPS[::-1], True), np.digitize(m[0, 0], [1, 1])),
    lambda m, w, f: (np.interp(m, rising(f), w[1:]), np.searchsorted(rising(f), m), np.digitize(m, rising(f)[::-1])),
    lambda v, w: (np.interp(w, np.maximum.accumulate(np.nan_to_num(v)), w[:3]), np.digitize(w, v[:1])),
    lambda v: (np.hanning(len(v) - 2), np.hamming(len(v) - 2), np.blackman(len(v) - 2)),
    lambda i, v: (np.bincount(i + 2, minlength=4), np.bincount(i + 2, v, 5)),
    lambda a: (np.einsum("ijk->kij", a), np.einsum("iji->ij", a), np.einsum("...", a), np.einsum("", a[0, 0, 0, ...])),
    lambda m, n, v: (np.einsum("ij,ij->ji", m, n), np.einsum("ij,k->ikj", m, v)),
    lambda a: np.apply_along_axis(np.flip, 1, a),
    lambda a: (np.apply_along_axis(np.max, 0, a), np.apply_along_axis(np.max, 0, a[0, 0])),
    lambda m: np.apply_along_axis(lambda row: np.outer(row, row).T, 0, m),
    # Python's own
    lambda v: (max(v), min(v), max(v[0], v[1]), any(v), all(v), math.prod(v), bool(v[0]), v.tolist(), v[0].item()),
    lambda v: (operator.not_(v[0]), operator.truth(v[0]), float(v[0]), np.isscalar(v[0]), np.result_type(v, 1.0)),
    lambda v: (type(v[0]), type(v), isinstance(v[0], float), isinstance(v, np.ndarray)),
    lambda f: (int(f[0]), round(f[0]), round(f[0], 1), math.floor(f[0]), math.ceil(f[0]), math.trunc(float(f[0]))),
    lambda v: (math.isnan(v[0]), math.isinf(v[0]), math.isfinite(v[0]), math.fabs(v[0]), math.copysign(1, v[1] > 0)),
    lambda w, m, e: (sum(w), sum(m), sum(w, 0.0), sum(m, 1), sum(e), sum(w[:0], 0.5)),
    lambda w, m: (sum(w, 0.1), sum(w, np.float32(3)), sum(w, True), sum(w, m), sum(m, m[0]), sum(w, start=np.int8(1))),
    lambda w: (sum(x for x in w), sum((x for x in w), 0.0), sum([w[0], w[1]]), sum(reversed(w))),
    lambda v, w: (list(zip(v, w, strict=False)), list(enumerate(v, 1)), list(reversed(v)), list(range(len(v)))),
    lambda v: (list(itertools.pairwise(v)), list(itertools.product(v, range(2))), list(itertools.combinations(v, 2))),
    lambda i: sum(i[n] * n for n in range(len(i))),
    lambda m: (list(np.ndindex(m.shape)), list(np.ndenumerate(m)), list(m)),
]  # fmt: skip

# These hold a sum, whose order is free, or a function of the math library.
CLOSE = [
    lambda m: (np.nancumsum(m, 1), np.nancumprod(m), np.vander(m[0])),
    lambda i: (np.polyfit(np.arange(3), i, 1), np.unwrap(i * 2.5), math.dist(i, (1, 2, 3)), math.hypot(*i)),
    lambda a: (np.sum(a), a.sum(1), np.sum(a, 0, keepdims=True), np.prod(a, 2), a.prod(), np.add.reduce(a)),
    lambda a: (np.mean(a), a.mean(1), np.var(a, 0), a.var(1, ddof=1), np.std(a, 2), a.std()),
    lambda e: (e.sum(0), e.prod(), e.mean(0), e.any(0), np.nansum(e, 0), np.nanmean(e, 0), e.cumsum(0)),
    lambda a: (np.nansum(a, 1), np.nanprod(a, 0), np.nanmean(a, 2), np.nanmean(a)),
    lambda a: (np.nanvar(a, 1), np.nanstd(a, 0, ddof=1), np.nanvar(a, 0, ddof=2)),
    lambda a: (np.cumsum(a), a.cumsum(1), np.cumprod(a, 0), a.cumprod(2)),
    lambda a: (np.trace(a), a.trace(0, 1, 2), np.linalg.norm(a), np.linalg.norm(a, axis=1), np.linalg.norm(a, 1, 0)),
    lambda a, c: (a[c].sum(), a[c].sum(0), a[c].mean(0), a[:, c[0]].sum(1)),
    lambda q: (np.cumsum(q[::-1], 0, q.dtype, q), np.sum(q, 0, q.dtype, q[0]), np.matmul(q, q, out=q)),
    lambda m, q, v: (m @ q, m @ v, v @ q, v @ v, np.matmul(m, q, dtype=float), multiplied(m.copy(), q)),
    lambda a, m: (a @ m, m @ a, a @ a.mT, a @ m[:, 0], m[0] @ a),
    lambda a: (a[:, :, None, :] @ a[..., None], a[:, :, None] * a[..., None] @ a[0, :2], np.vecdot(a, a)),
    lambda a, m, v: (np.dot(a, m), m.dot(a), np.dot(m, v), np.dot(v, v), np.inner(m, m), np.vdot(m, m)),
    lambda a, m: (np.tensordot(a, m, 1), np.tensordot(m, a)),
    lambda a, m, e: (np.tensordot(m, m), np.tensordot(a, a, (1, 1)), e.T @ e),
    lambda m, q: (np.einsum("ij,jk->ik", m, q), np.einsum("ij,jk->ki", m, q)),
    lambda m, q: (np.einsum("ij,kj", m, q), np.einsum("ii", q)),
    lambda a, b: (np.einsum("ijk->ki", a), np.einsum("bij,bkj->bik", a, b), np.einsum("...j,...j", a, b)),
    lambda a, m: (np.einsum("ijk,kj->ji", a, m), np.einsum("iji,kj->kj", a, m), np.einsum("zyx,ay->xaz", a, m)),
    lambda m, q, f: (np.einsum("ij,jk,lk->il", m, q, m), np.einsum("ij,jk,k->i", m, q, f)),
    lambda m, q, f: np.einsum("ij,jk,k->i", m, q, f, optimize=["einsum_path", (0, 1), (0, 1)]),
    lambda w, v: (np.convolve(w, v), np.convolve(w, v[:2], "same"), np.correlate(w, v), np.correlate(w, w, "same")),
    lambda w, f: (np.convolve(w, f, "valid"), np.correlate(w, f, "full")),
    lambda q: (np.linalg.matrix_power(q, 1), np.linalg.matrix_power(q, 3), np.linalg.matrix_power(q, 6)),
    lambda q: (np.linalg.matrix_power(q, 0), np.linalg.matrix_power(regular(q), -2), np.linalg.inv(regular(q))),
    lambda q, v, a: (np.linalg.solve(regular(q), v), np.linalg.solve(regular(q).astype(np.float32), a)),
    lambda s, f: (np.linalg.solve(regular(s), f[:2]), np.linalg.inv(regular(s))),
    lambda q, s: (np.linalg.det(regular(q)), np.linalg.slogdet(regular(s)), np.linalg.det(q[:0, :0])),
    lambda q, s: (np.linalg.cholesky(regular(q)[::-1]), np.linalg.cholesky(regular(s)[..., ::-1, :], upper=True)),
    lambda a, b: (np.histogram(a, 3, weights=b * b), np.histogram(a, 4, (-2, 5), True)),
    lambda m: (np.histogram(m, STEPS), np.histogram(m, [-1, 0.5, 3], density=True)),
    lambda m, e: (np.histogram(m, 7, (0.1, 3)), np.histogram(e, 2), np.histogram(m[0, 0], 2)),
    lambda m: (np.histogram_bin_edges(m), np.histogram_bin_edges(m, 3, (m[0, 0], 200))),
    lambda v, f: [+x for x in (*np.histogram2d(v, f, (2, 3), weights=v), *np.histogram2d(v, v, STEPS))],
    lambda m: np.histogramdd(m.T, [2, [-3, 1, 9]], [(-3, 8), None], density=True)[0].copy(),
    lambda a, v: (np.trapezoid(a), np.trapezoid(a, v, axis=1), np.trapezoid(a, a, axis=0), np.trapezoid(v, dx=0.3)),
    lambda a, f: (np.average(a, 0), np.average(a, 1, f), np.average(a, 2, a * a + 1), np.average(f, weights=f)),
    lambda m, n, v: (np.cov(m), np.cov(v), np.cov(m, n, False), np.cov(v, m[:1], False), np.cov(m, ddof=3)),
    lambda m, v: (np.corrcoef(m), np.corrcoef(v), np.corrcoef(m, v)),
    lambda m, z: (np.sinc(m), np.sinc(z), np.sinc(m * np.float32(0))),
    lambda f: (np.logspace(f[0], f[1], 3), np.logspace(0, f[0], 2, False, 2)),
    lambda w: (np.hanning(len(w)), np.hamming(len(w)), np.blackman(len(w))),
    lambda f: [g(f[0]) for g in (math.sin, math.cos, math.tan, math.sinh, math.cosh, math.tanh, math.atan, math.asinh)],
    lambda f: [g(f[0]) for g in (math.exp, math.exp2, math.expm1, math.cbrt, math.erf, math.erfc, math.degrees)],
    lambda f: [g(1 + abs(f[0])) for g in (math.sqrt, math.log, math.log2, math.log10, math.log1p, math.acosh)],
    lambda f: [g(complex(f[0], f[1])) for g in (cmath.sin, cmath.cos, cmath.tan, cmath.sinh, cmath.cosh, cmath.tanh)],
    lambda f: [g(complex(f[0], f[1])) for g in (cmath.asin, cmath.acos, cmath.atan, cmath.asinh, cmath.acosh)],
    lambda f: [g(complex(f[0], 2)) for g in (cmath.atanh, cmath.exp, cmath.log, cmath.log10, cmath.sqrt, cmath.phase)],
    lambda f: (np.angle(f + 1j), cmath.polar(complex(f[0], f[1])), cmath.rect(f[0], f[1] / 9)),
    lambda f: [g(f[0] / 9) for g in (math.asin, math.acos, math.atanh, math.radians)],
    lambda f: [g(abs(f[0]), f[1]) for g in (math.atan2, math.hypot, math.fmod, math.pow, math.nextafter)],
]  # fmt: skip


def assigned(array, key, value):
    array[key] = value
    return array


def with_attribute(array, name, value):
    setattr(array, name, value)
    return array


def rising(x):
    return np.maximum.accumulate(x)


def updated(x, y):
    x += y
    x *= y
    x -= y[::-1]
    x //= y
    x %= y
    x **= 2
    x /= y


def multiplied(x, y):
    x @= y
    return x


def updated_bits(x, y):
    x <<= 3
    x >>= 1
    x &= y[..., 0]
    x |= 8
    x ^= y[..., 1]


def laid_out(array, layout):
    """An array like this one, but for its strides. One that is broadcast repeats its first row."""
    if not array.ndim or not array.size or layout == "C":
        return array.copy()
    if layout == "broadcast":
        return np.broadcast_to(array[:1].copy(), array.shape)
    if layout == "reversed":
        return np.flip(np.flip(array).copy())
    if layout == "gaps":
        return np.asfortranarray(array.repeat(2, 0))[::2]
    order = np.arange(array.ndim)[::-1] if layout == "F" else np.roll(np.arange(array.ndim), 1)
    return array.transpose(order).copy().transpose(np.argsort(order))


def inputs(row, dtype, layouts, edges, seed):
    """The arguments of a row, which take the `layouts` in turn. With `edges`, some are ties, limits or not finite."""
    generator, made = np.random.default_rng(seed), []
    for name, layout in zip(inspect.signature(row).parameters, itertools.cycle(layouts)):
        shape, fixed = INPUTS[name]
        kind = np.dtype(fixed or dtype)
        if is_float(kind):
            array = generator.uniform(-3, 3, shape)
            if edges and not fixed:
                odd = generator.choice([np.nan, np.inf, -np.inf, 0, 0.5, 0.5, 3], shape)
                array = np.where(generator.random(shape) < 0.4, odd, array)
        elif kind == np.bool_:
            array = generator.random(shape) < 0.6
        else:
            array = generator.integers(*((-2, 2) if fixed else (-120, 120) if edges else (1, 9)), shape)
        made.append(laid_out(np.asarray(array).astype(kind), layout))
    return made


def leaves(value):
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, tuple | list) else [value]


def steps_of(array):
    return [stride for stride, extent in zip(array.strides, array.shape, strict=True) if extent > 1 and array.size]


def assert_equal_values(found, expected, exact):
    if exact or not (is_float(np.asarray(expected).dtype) or np.iscomplexobj(expected)):
        np.testing.assert_array_equal(found, expected)
    else:
        tolerance = 64 * np.finfo(np.asarray(expected).dtype).eps
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def differences(row, dtype, layouts, edges=False, symbolic=False, seed=0):
    """In words, how the traced row differs from the real one. There is nothing to compare where that one raises."""
    ours, theirs = (inputs(row, dtype, layouts, edges, seed) for _ in range(2))
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = leaves(row(*theirs))
    except (TypeError, ValueError, ArithmeticError):
        return None
    symbols = all_symbolic(row, ours) if symbolic else frozenset()
    found = leaves(interpret(trace(row, tuple(ours), {}, symbolic=symbols, specs=False).state, *ours))
    faults = []
    for n, (got, wanted) in enumerate(zip(found + ours, expected + theirs, strict=True)):
        if isinstance(wanted, np.ndarray | np.generic):
            kinds = [(type(x), getattr(x, "dtype", None), np.shape(x)) for x in (got, wanted)]
            if kinds[0] != kinds[1]:
                faults.append(f"{n} is {kinds[0]}, not {kinds[1]}")
                continue
        try:
            assert_equal_values(got, wanted, row in EXACT)
        except AssertionError:
            faults.append(f"{n} is {np.asarray(got).tolist()}, not {np.asarray(wanted).tolist()}")
        if isinstance(wanted, np.ndarray):
            shared = [
                [np.shares_memory(x, argument) for argument in given] for x, given in ((got, ours), (wanted, theirs))
            ]
            if shared[0] != shared[1]:
                faults.append(f"{n} is a view of the arguments {shared[0]}, not {shared[1]}")
            elif steps_of(got) != steps_of(wanted):
                faults.append(f"{n} has the strides {got.strides}, not {wanted.strides}")
    return faults


def line_of(row):
    return f"line {row.__code__.co_firstlineno}"


# A dtype, the layouts, whether there are edge values, and whether sizes are symbols.
VARIANTS = [
    (np.float64, ["C"], False, False),
    (np.float32, ["F"], True, False),
    (np.uint8, ["rolled"], True, False),
    (np.float16, ["broadcast", "F"], False, False),
    (np.bool_, ["gaps", "C"], False, False),
    (np.int8, ["reversed"], True, False),
    (np.float64, ["F", "rolled", "broadcast"], True, True),
]


@pytest.mark.parametrize("row", EXACT + CLOSE, ids=line_of)
def test_a_function_is_numpys_or_pythons(row):
    compared = {str(variant): found for variant in VARIANTS if (found := differences(row, *variant)) is not None}
    assert compared, "The row raises for every variant."
    assert not {variant: found for variant, found in compared.items() if found}


def test_every_handler_has_a_row(monkeypatch):
    """Only what a row calls itself counts, and not what one handler calls of another."""
    assert handler_of(print) is None  # A miss loads them all.
    missing, open_calls = set(HANDLERS), []
    missing -= {SPLIT_ARRAYS, SPLIT_NUMBERS}  # They only call the others: see test_union_arrays.py.
    missing -= {AS_INDEX, WITHOUT_DATA}  # These are no functions: other handlers use them for bounds from data.

    def watched(name, handler):
        def call(*args, **kwargs):
            if not open_calls or isinstance(name, np.ufunc):  # A ufunc's is called by that of all ufuncs.
                missing.discard(name)
            open_calls.append(name)
            try:
                return handler(*args, **kwargs)
            finally:
                open_calls.pop()

        return call

    for key in list(missing):
        monkeypatch.setitem(HANDLERS, key, watched(key, HANDLERS[key]))
    for row in EXACT + CLOSE:
        arguments = inputs(row, np.float64, ["C"], False, 0)
        trace(row, tuple(arguments), {}, symbolic=all_symbolic(row, arguments), specs=False)
    for row, _, _ in REFUSED:
        with contextlib.suppress(ps.Error):
            trace(row, tuple(inputs(row, np.float64, ["C"], False, 0)), {}, specs=False)
    assert not missing, ", ".join(sorted(map(str, missing)))


REFUSED = [
    (lambda w: assigned(x := np.tile(w, 2), slice(0, 8, 2), x[:4]), ps.Unsupported, "another stride"),
    (lambda q: assigned(q, 1, q[:, 2]), ps.Unsupported, "another stride"),
    (lambda v: np.searchsorted([2, 1, 3], v), ps.DataError, "out of order"),
    (lambda v, w: np.searchsorted(np.r_[v * v + 1, 0], w), ps.DataError, "out of order"),
    (lambda v, w: np.interp(w, -rising(v) - np.arange(3), v), ps.DataError, "out of order"),
    (lambda v, w: np.digitize(w, np.r_[0, v * v + 1, 0]), ps.DataError, "out of order"),
    (lambda v: np.average(v, weights=v * 0), ps.DataError, "sum to zero"),
    (lambda m: np.linalg.matrix_power(m, 1), np.linalg.LinAlgError, "square"),
    (lambda m, q: np.linalg.solve(q, m), ps.ArgumentError, r"\(3, 3\) and \(2, 3\)"),
    (lambda q: np.linalg.inv(q.astype(np.float16)), ps.ArgumentError, "float16"),
    (lambda v: np.histogram(v / 0), ps.DataError, "not finite"),
    (lambda v: np.histogram(v, 3, (v[0], v[0] - 1)), ps.DataError, "ends before"),
    (lambda v: np.histogram(v, 9, (1, 1 + 4e-16)), ps.ArgumentError, "too many bins"),
    (lambda v: np.histogram(v, np.r_[0, v * v + 1, 0]), ps.DataError, "monotonically"),
    (lambda v, w: np.histogram(v, weights=w), ps.ArgumentError, "shapes"),
    (lambda v: np.histogram(v, "auto"), ps.Unsupported, "number of bins"),
    (lambda m: np.einsum("ii->i", m), ps.ArgumentError, "diagonal"),
]  # fmt: skip


@pytest.mark.parametrize(("row", "error", "words"), REFUSED)
def test_where_numpy_has_no_one_answer_there_is_an_error(row, error, words):
    arguments = inputs(row, np.float64, ["C"], False, 0)
    with pytest.raises(error, match=words):
        interpret(trace(row, tuple(arguments), {}, specs=False).state, *arguments)


def test_a_table_out_of_order_is_a_fault_of_the_run(target):
    search, keys = ps.jit(lambda table, keys: np.searchsorted(table, keys), target=target), np.arange(5.0)
    table = np.array([0.5, 2, 2, np.nan])
    np.testing.assert_array_equal(search(table, keys), np.searchsorted(table, keys))
    with pytest.raises(ps.DataError, match="out of order"):
        search(table[::-1].copy(), keys)
        ps.synchronize()


VIEWS = [
    lambda q: np.einsum("ii->i", q), lambda q: np.einsum("ij->ji", np.broadcast_to(q, q.shape)), lambda q: np.diag(q),
    lambda q: q.diagonal().copy(), lambda q: q.diagonal()[[0, 1]], lambda q: np.asarray(q.diagonal()),
    lambda q: np.broadcast_to(q[0], (2, 3)).ravel(), lambda q: np.broadcast_to(q, (3, 3)).T,
    lambda q: np.broadcast_arrays(q, q[0])[0], lambda q: sliding_window_view(q, 2, 0), lambda q: np.diag(q[0]),
    lambda q: np.split(q, 3)[1], lambda q: np.meshgrid(q[0], q[1])[0], lambda q: np.linalg.matrix_power(q, 1),
    lambda q: q[q[0, 0].astype(int) % 3], lambda q: np.diff(q, 0), lambda q: np.tile(q, 1), lambda q: np.pad(q, 0),
]  # fmt: skip


@pytest.mark.parametrize("n", range(len(VIEWS)))
def test_a_write_goes_through_a_view_or_is_refused_as_in_numpy(n):
    def overwrite(q):
        VIEWS[n](q)[...] = 7

    try:
        overwrite(sample(3, 3))
    except ValueError:
        with pytest.raises(ps.Unsupported, match="writing to"):
            state_of(overwrite, sample(3, 3))
    else:
        check(overwrite, sample(3, 3))


def test_a_temporary_need_not_have_numpys_layout():
    def attention(q, k, v):
        weights = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k))
        return np.einsum("bhqk,bkhd->bqhd", weights, v), np.einsum("bqhd,bkhd->bhqk", q, v)

    arguments = [sample(2, 3, 2, 2, seed=seed) for seed in range(3)]
    state = state_of(attention, *arguments)
    assert state.arrays["weights"].memory_order == [0, 1, 2, 3]
    assert agrees(state, attention, *arguments)[1].strides == attention(*arguments)[1].strides


def ravel_then_write(make):
    def function(a, i):
        made = make(a, i)
        flat = made.ravel()
        made += 50
        return flat

    return function


@pytest.mark.parametrize(
    "make",
    [
        lambda a, i: a[:, i],
        lambda a, i: a[i],
        lambda a, i: np.pad(a.T, 1),
        lambda a, i: np.einsum("ij,kj->ki", a.T, a.T[:2]),
        lambda a, i: np.einsum("ij,ij->ji", a, a),
    ],
)
def test_a_ravel_is_a_view_only_where_numpys_is(make, target):
    function, a, i = ravel_then_write(make), np.arange(12).reshape(3, 4), np.array([2, 0, 1])
    np.testing.assert_array_equal(ps.jit(function, target=target)(a, i), function(a, i), strict=True)


def turned_in_a_loop(a, i):
    b = a * 1
    for _ in range(len(a)):
        b = (b.T * 2).copy().T
    return b


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda a, i: np.einsum("ij,kj->ik", a, a, optimize=True), "3,4"),
        (lambda a, i: np.einsum("ij,kj->ik", a, a, optimize=True)[..., None].sum(2) * 2, "3,4"),
        (lambda a, i: a.T * 2 + a, "400,400"),
        (lambda a, i: np.stack([a.T for _ in range(9)]), "3,4"),
        (lambda a, i: np.unravel_index(i, (2, 2))[0], "3,4"),
        (lambda a, i: np.pad(a.T, 1).T, "M,N"),
        (lambda a, i: a.reshape(-1, 2, order="F").T * 2, "M,N"),
        (lambda a, i: np.concatenate([a.T, a.T]).T, "M,N"),
        (lambda a, i: (a.T.copy().T if i[0] else a) * 2, "3,4"),
        (turned_in_a_loop, "3,4"),
    ],
)
def test_a_write_that_would_show_an_unknown_layout_is_refused(make, shape):
    ps.trace(lambda a, i: make(a, i).ravel(), f"i64[{shape}]", "i64[3]")
    with pytest.raises(ps.Unsupported, match="writing"):
        ps.trace(ravel_then_write(make), f"i64[{shape}]", "i64[3]")


# A step of a chain. `k` is an axis.
STEPS_OF_CHAINS = [
    lambda y, k: np.moveaxis(y, k, 0), lambda y, k: np.flip(y, k), lambda y, k: y[..., ::2], lambda y, k: y[:, [1, 0]],
    lambda y, k: y + y[:1], lambda y, k: y.copy("K"), lambda y, k: np.pad(y, (0, 1)), lambda y, k: y.cumsum(k),
    lambda y, k: np.concatenate([y, y], k), lambda y, k: np.stack([y, y], k).max(-1), lambda y, k: np.tril(y),
    lambda y, k: y @ y.mT, lambda y, k: np.einsum("ijk,ijk->kij", y, y), lambda y, k: np.roll(y, 1, k),
    lambda y, k: y.reshape(y.shape[::-1]), lambda y, k: np.broadcast_to(y[:1], y.shape), lambda y, k: np.tile(y, 1),
]  # fmt: skip


@pytest.mark.parametrize("seed", range(60))
def test_a_random_chain_ends_in_numpys_layout(seed):
    generator = random.Random(seed)
    chain = [(generator.choice(STEPS_OF_CHAINS), generator.randrange(3)) for _ in range(3)]

    def function(a):
        for step, axis in chain:
            a = step(a, axis)
        return a * 2

    layout = generator.choice(["C", "F", "rolled", "gaps", "reversed", "broadcast"])
    assert not differences(function, np.int64, [layout], seed=seed)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_einsum_that_is_not_optimized_takes_no_factor_out_of_a_sum(dtype, target):
    def three(a, b, c):
        return np.einsum("ij,jk,k->i", a, b, c, optimize=False)

    huge = np.sqrt(np.finfo(dtype).max) * 4
    a, b, c = np.full((4, 3), 1 / huge), np.full((3, 3), huge), np.array([huge, huge, -huge / 2])
    a[0, 0] = np.inf
    arguments = [each.astype(dtype) for each in (a, b, c)]
    np.testing.assert_allclose(ps.jit(three, target=target)(*arguments), three(*arguments), rtol=1e-5)
