"""Scaled dot-product attention as its definition, in each form that ATen has. It is fused as a user's would be.

    scores = scale * q @ k.T + mask
    weights = exp(scores - max(scores))
    result = weights @ v / sum(weights)

The backward pass finds the weights again from the saved log-sum-exp. A row that is masked throughout gives zeros.
Where several heads of queries share one of keys, they get an axis of their own: [batch, head, group, row, feature].
"""

import math
from typing import Any

import numpy as np

from polysched.interop.pytorch.operators.aten import widened

# The kernels of `efficient` keep the log-sum-exp of a whole number of such tiles of rows.
_ROW_TILE = 32


def on_host(
    q: Any, k: Any, v: Any, dropout_p: float = 0, is_causal: bool = False, attn_mask: Any = None, scale: Any = None
) -> Any:
    return _forward(q, k, v, attn_mask, 0 if is_causal else None, scale)


def on_host_backward(
    gradient: Any, q: Any, k: Any, v: Any, out: Any, log_sum: Any, dropout_p: float, is_causal: bool,
    attn_mask: Any = None, scale: Any = None,
) -> Any:  # fmt: skip
    return _backward(gradient, q, k, v, out, log_sum, attn_mask, 0 if is_causal else None, scale)


def flash(
    q: Any, k: Any, v: Any, dropout_p: float = 0, is_causal: bool = False, debug: bool = False, scale: Any = None
) -> Any:
    """Here the diagonal of a causal mask ends in the last corner. In the other forms it starts in the first."""
    return _forward(q, k, v, None, k.shape[2] - q.shape[2] if is_causal else None, scale)


def flash_backward(
    gradient: Any, q: Any, k: Any, v: Any, out: Any, log_sum: Any, starts_q: None, starts_k: None, max_q: None,
    max_k: None, dropout_p: float, is_causal: bool, seed: None, offset: None, scale: Any = None,
) -> Any:  # fmt: skip
    return _backward(gradient, q, k, v, out, log_sum, None, k.shape[2] - q.shape[2] if is_causal else None, scale)


def efficient(
    q: Any, k: Any, v: Any, bias: Any, saves: bool, dropout_p: float = 0, is_causal: bool = False, scale: Any = None
) -> Any:
    out, log_sum = _forward(q, k, v, bias, 0 if is_causal else None, scale)
    if not saves:
        return out, log_sum[:, :, :0]
    return out, np.pad(log_sum, ((0, 0), (0, 0), (0, -q.shape[2] % _ROW_TILE)), constant_values=np.inf)


def efficient_backward(
    gradient: Any, q: Any, k: Any, v: Any, bias: Any, out: Any, log_sum: Any, seed: None, offset: None,
    dropout_p: float, wanted: Any, is_causal: bool = False, scale: Any = None,
) -> Any:  # fmt: skip
    return _backward(gradient, q, k, v, out, log_sum[:, :, : q.shape[2]], bias, 0 if is_causal else None, scale)


def cudnn(
    q: Any, k: Any, v: Any, bias: Any, saves: bool, dropout_p: float = 0, is_causal: bool = False,
    debug: bool = False, scale: Any = None,
) -> Any:  # fmt: skip
    out, log_sum = _forward(q, k, v, bias, 0 if is_causal else None, scale)
    return out, log_sum[..., None]


def cudnn_backward(
    gradient: Any, q: Any, k: Any, v: Any, out: Any, log_sum: Any, seed: None, offset: None, bias: Any, starts_q: None,
    starts_k: None, max_q: None, max_k: None, dropout_p: float, is_causal: bool, scale: Any = None,
) -> Any:  # fmt: skip
    return _backward(gradient, q, k, v, out, log_sum[..., 0], bias, 0 if is_causal else None, scale)


def _forward(q: Any, k: Any, v: Any, mask: Any, diagonal: Any, scale: Any) -> Any:
    """The result and the log-sum-exp. Unless `diagonal` is None, row i sees the columns up to i + diagonal."""
    scores = _scores(q, k, mask, diagonal, scale)
    peak = scores.max(axis=-1, keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0)
    weights = np.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    mixed = _rounded(weights, v) @ _shared(v, q)
    total = np.where(total == 0, 1, total)
    return _ungrouped(mixed / total, q), _ungrouped(peak + np.log(total), q)[..., 0]


def _backward(
    gradient: Any, q: Any, k: Any, v: Any, out: Any, log_sum: Any, mask: Any, diagonal: Any, scale: Any
) -> Any:
    """The gradients of q, k and v, and of the scores."""
    gradient = _grouped(widened(gradient), k)
    weights = np.exp(_scores(q, k, mask, diagonal, scale) - _grouped(log_sum[..., None], k))
    mean = (gradient * _grouped(widened(out), k)).sum(axis=-1, keepdims=True)
    of_scores = weights * (gradient @ _shared(v, q).mT - mean)
    over_rows = "bhij,bhid->bhjd" if gradient.ndim == 4 else "bhgij,bhgid->bhjd"
    of_q = _rounded(of_scores, q) @ _shared(k, q) * _scale(q, scale)
    of_k = np.einsum(over_rows, _rounded(of_scores, q), _grouped(widened(q), k), optimize=True) * _scale(q, scale)
    of_v = np.einsum(over_rows, _rounded(weights, v), gradient, optimize=True)
    return _ungrouped(of_q, q), of_k, of_v, _ungrouped(of_scores, q)


def _scores(q: Any, k: Any, mask: Any, diagonal: Any, scale: Any) -> Any:
    rows, columns = q.shape[2], k.shape[2]
    scores = _grouped(widened(q), k) @ _shared(k, q).mT * _scale(q, scale)
    if mask is not None:
        scores = scores + _grouped(np.broadcast_to(widened(mask), (*q.shape[:3], columns)), k)
    if diagonal is not None:
        scores = np.where(np.arange(rows)[:, None] + diagonal >= np.arange(columns), scores, -np.inf)
    return scores


def _scale(q: Any, scale: Any) -> Any:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


def _rounded(factor: Any, like: Any) -> Any:
    """A product of halves, which tensor cores can take, is summed in float32."""
    return factor if factor.dtype == like.dtype else widened(factor.astype(like.dtype))


def _grouped(x: Any, k: Any) -> Any:
    """For an array that has the heads of the queries."""
    batch, heads, rows, features = x.shape
    return x if heads == k.shape[1] else x.reshape(batch, k.shape[1], heads // k.shape[1], rows, features)


def _ungrouped(x: Any, q: Any) -> Any:
    return x if x.ndim == 4 else x.reshape(*q.shape[:3], x.shape[-1])


def _shared(x: Any, q: Any) -> Any:
    """For an array that has the heads of the keys."""
    return widened(x) if x.shape[1] == q.shape[1] else widened(x)[:, :, None]
