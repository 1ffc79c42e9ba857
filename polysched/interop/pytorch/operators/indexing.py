"""Reads and writes at indices from data: embeddings, gathers, scatters, and the last step of a cross entropy.

NumPy counts a negative index from the end, and of these only `index`, `index_put` and `index_fill` do. For the others
`_strict` moves it out of range, so that the compiler's own check finds it. Sums of halves are made in float32.
"""

from typing import Any

import numpy as np

from polysched.interop.pytorch.operators.aten import widened

_NONE, _MEAN = 0, 1
_FOLDS: dict[str, Any] = {"sum": np.add, "mean": np.add, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}


def embedding(weight: Any, indices: Any, *of_the_gradient: Any) -> Any:
    return weight[_strict(indices, len(weight))]


def embedding_dense_backward(gradient: Any, indices: Any, rows: Any, padding_idx: Any, by_frequency: bool) -> Any:
    gradient, places = widened(gradient), _strict(indices, rows)
    if by_frequency:
        counts = np.zeros(rows, np.int64)
        np.add.at(counts, places, 1)
        gradient = gradient / counts[places].astype(gradient.dtype)[..., None]
    table = np.zeros((rows, gradient.shape[-1]), gradient.dtype)
    np.add.at(table, places, gradient if padding_idx < 0 else np.where(indices[..., None] == padding_idx, 0, gradient))
    return table


def index(x: Any, indices: Any) -> Any:
    return x[_key(indices)]


def index_select(x: Any, dim: int, indices: Any) -> Any:
    return np.take(x, _strict(np.atleast_1d(indices), x.shape[dim]), dim)


def gather(x: Any, dim: int, indices: Any, sparse_grad: bool = False) -> Any:
    return x[_key_along(x, dim, indices)]


def index_put(x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    if accumulate:
        return _folded(x, _key(indices), values, "sum")
    return _stored(x, _key(indices), values)


def index_add(x: Any, dim: int, indices: Any, source: Any, alpha: Any = 1) -> Any:
    key = _whole_slices(x, dim, _strict(indices, x.shape[dim]))
    return _folded(x, key, source if alpha == 1 else alpha * widened(source), "sum")


def index_copy(x: Any, dim: int, indices: Any, source: Any) -> Any:
    return _stored(x, _whole_slices(x, dim, _strict(indices, x.shape[dim])), source)


def index_fill(x: Any, dim: int, indices: Any, value: Any) -> Any:
    return _stored(x, _whole_slices(x, dim, indices), value)


def scatter(x: Any, dim: int, indices: Any, source: Any) -> Any:
    return _stored(x, _key_along(x, dim, indices), _corner(source, indices) if np.ndim(source) else source)


def scatter_add(x: Any, dim: int, indices: Any, source: Any) -> Any:
    return scatter_reduce(x, dim, indices, source, "sum")


def scatter_reduce(x: Any, dim: int, indices: Any, source: Any, reduce: str, include_self: bool = True) -> Any:
    key, terms = _key_along(x, dim, indices), _corner(source, indices)
    if not include_self:  # An extreme may start from any of its terms.
        x = _stored(x, key, terms if reduce in ("amax", "amin") else int(reduce == "prod"))
    result = _folded(x, key, terms, reduce)
    if reduce != "mean":
        return result
    counts = np.maximum(_folded(np.full(x.shape, int(include_self)), key, 1, "sum"), 1).astype(result.dtype)
    return result / counts if result.dtype.kind == "f" else result // counts


def nll_loss_forward(x: Any, target: Any, weight: Any, reduction: int, ignore_index: Any) -> Any:
    """The loss, and the sum of the weights. The classes lie along axis 1, or along the only one."""
    rows = x if x.ndim > 1 else x[None]
    classes, is_kept, weights = _targets(rows, target, weight, ignore_index)
    losses = np.where(is_kept, -weights * widened(rows[_key_along(rows, 1, classes)]), 0)
    total = np.where(is_kept, weights, 0).sum()
    if reduction == _NONE:
        return (losses[:, 0], np.zeros_like(total)) if x.ndim > 1 else (losses[0, 0], total)
    return losses.sum() / total if reduction == _MEAN else losses.sum(), total


def nll_loss_backward(
    gradient: Any, x: Any, target: Any, weight: Any, reduction: int, ignore_index: Any, total: Any
) -> Any:
    """A choice for each element and no scatter, so that it fuses with the gradient of a log-softmax."""
    rows = x if x.ndim > 1 else x[None]
    classes, is_kept, weights = _targets(rows, target, weight, ignore_index)
    share = widened(gradient) / widened(total) if reduction == _MEAN else widened(gradient)
    share = share[:, None] if reduction == _NONE and x.ndim > 1 else share
    is_target = np.arange(rows.shape[1])[(..., *[None] * (rows.ndim - 2))] == classes
    result = np.where(is_target & is_kept, -weights * share, 0)
    return result if x.ndim > 1 else result[0]


def _targets(x: Any, target: Any, weight: Any, ignore_index: Any) -> Any:
    """Each sample's class, whether it counts, and its weight, all with an axis of 1 for the classes."""
    classes = np.atleast_1d(target).astype(np.int64)[:, None]
    is_kept = classes != ignore_index
    classes = np.where(is_kept, classes, 0)
    weights = np.ones((), x.dtype) if weight is None else weight[_strict(classes, x.shape[1])]
    return classes, is_kept, widened(weights)


def _strict(indices: Any, length: Any) -> Any:
    return np.where(indices < 0, length, indices.astype(np.int64))


def _key(indices: Any) -> Any:
    return tuple([slice(None) if one is None else one for one in indices])


def _whole_slices(x: Any, dim: int, indices: Any) -> Any:
    return (*[slice(None)] * (dim % x.ndim), np.atleast_1d(indices))


def _key_along(x: Any, dim: int, indices: Any) -> Any:
    """An element for each index. Along the other axes it lies where its index does."""
    key = list(np.indices(indices.shape, sparse=True))
    key[dim] = _strict(indices, x.shape[dim])
    return tuple(key)


def _corner(source: Any, indices: Any) -> Any:
    return source[tuple([slice(extent) for extent in indices.shape])]


def _stored(x: Any, key: Any, values: Any) -> Any:
    result = x.copy()
    result[key] = values
    return result


def _folded(x: Any, key: Any, terms: Any, reduce: str) -> Any:
    result = widened(x).copy()
    _FOLDS[reduce].at(result, key, terms if isinstance(terms, int) else widened(terms))
    return result
