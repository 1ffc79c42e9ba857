"""Scaled dot-product attention as its definition, in each form that ATen has. It is fused as a user's would be.

    scores = scale * q @ k.T + mask
    weights = exp(scores - max(scores))
    result = weights @ v / sum(weights)

The backward pass finds the weights again from the saved log-sum-exp. A row that is masked throughout gives zeros.
Arrays are [batch, head, row, feature], and a group of heads of the queries may share one of the keys and values.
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
    batch, heads, rows, _ = q.shape
    if rows == 1 and heads != k.shape[1] and diagonal is None:
        # As the rows of one head, the single queries of a group read their keys once.
        group = batch, k.shape[1], heads // k.shape[1]
        if mask is not None:
            mask = np.broadcast_to(mask, (batch, heads, 1, k.shape[2])).reshape(*group, k.shape[2])
        out, log_sum = _forward(q.reshape(*group, q.shape[3]), k, v, mask, None, scale)
        return out.reshape(batch, heads, 1, v.shape[3]), log_sum.reshape(batch, heads, 1)
    scores = _scores(q, k, mask, diagonal, scale)
    peak = scores.max(axis=-1, keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0)
    weights = np.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    mixed = _rounded(weights, v) @ _for_each_head(v, q)
    total = np.where(total == 0, 1, total)
    return mixed / total, (peak + np.log(total))[..., 0]


def _backward(
    gradient: Any, q: Any, k: Any, v: Any, out: Any, log_sum: Any, mask: Any, diagonal: Any, scale: Any
) -> Any:
    """The gradients of q, k and v, and of the scores."""
    mean = (widened(gradient) * widened(out)).sum(axis=-1, keepdims=True)

    # Each gradient works these out for itself. It can then do so a tile at a time, and they are never stored.
    def weights() -> Any:
        return np.exp(_scores(q, k, mask, diagonal, scale) - log_sum[..., None])

    def of_scores() -> Any:
        return weights() * (widened(gradient) @ _for_each_head(v, q).mT - mean)

    of_q = _rounded(of_scores(), q) @ _for_each_head(k, q) * _scale(q, scale)
    of_k = _rounded(of_scores(), q).mT @ widened(q) * _scale(q, scale)
    of_v = _rounded(weights(), v).mT @ widened(gradient)
    return of_q, _over_groups(of_k, k), _over_groups(of_v, v), of_scores()


def _scores(q: Any, k: Any, mask: Any, diagonal: Any, scale: Any) -> Any:
    scores = widened(q) @ _for_each_head(k, q).mT * _scale(q, scale)
    if mask is not None:
        scores = scores + widened(mask)
    if diagonal is not None:
        scores = np.where(np.arange(q.shape[2])[:, None] + diagonal >= np.arange(k.shape[2]), scores, -np.inf)
    return scores


def _scale(q: Any, scale: Any) -> Any:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


def _rounded(factor: Any, like: Any) -> Any:
    """A product of halves, which tensor cores can take, is summed in float32."""
    return factor if factor.dtype == like.dtype else widened(factor.astype(like.dtype))


def _for_each_head(shared: Any, q: Any) -> Any:
    """Keys or values, with the heads of the queries."""
    return widened(shared if shared.shape[1] == q.shape[1] else np.repeat(shared, q.shape[1] // shared.shape[1], 1))


def _over_groups(parts: Any, shared: Any) -> Any:
    """The gradient of keys or values, from that for each head of the queries."""
    batch, heads, rows, features = shared.shape
    if heads == parts.shape[1]:
        return parts
    return parts.reshape(batch, heads, parts.shape[1] // heads, rows, features).sum(axis=2)
