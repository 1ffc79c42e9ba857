"""A product and the reductions that read it, as a user of NumPy writes them."""

import math

import numpy as np

# The most that a capped score can be, and how many keys a query looks back.
CAP, WINDOW = 30, 512


def softmax(s):
    e = np.exp(s - s.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def scores(q, k):
    return q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])


def attention(q, k, v):
    return softmax(scores(q, k)) @ v


def attention_causal(q, k, v):
    return softmax(np.where(np.tri(q.shape[-2], dtype=bool), scores(q, k), -np.inf)) @ v


def attention_window(q, k, v):
    position = np.arange(q.shape[-2])
    back = position[:, None] - position
    return softmax(np.where((back >= 0) & (back < WINDOW), scores(q, k), -np.inf)) @ v


def attention_bias(q, k, v, bias):
    return softmax(scores(q, k) + bias) @ v


def attention_soft_cap(q, k, v):
    return softmax(CAP * np.tanh(scores(q, k) / CAP)) @ v


def attention_sigmoid(q, k, v):
    return 1 / (1 + np.exp(-scores(q, k))) @ v


def gqa_decode(q, k, v):
    """One query for each of a few heads, which share their keys and values."""
    s = np.einsum("bhgd,bhtd->bhgt", q, k) / math.sqrt(q.shape[-1])
    return np.einsum("bhgt,bhtd->bhgd", softmax(s), v)


def nearest(q, x):
    return ((q * q).sum(1)[:, None] - 2 * q @ x.T + (x * x).sum(1)).argmin(axis=1)


def kmeans_step(x, centres):
    labels = ((x[:, None, :] - centres[None]) ** 2).sum(axis=2).argmin(axis=1)
    sums = np.zeros_like(centres)
    np.add.at(sums, labels, x)
    return sums / np.bincount(labels, minlength=len(centres))[:, None]


def kernel_sum(x, y, weights):
    squares = (x * x).sum(1)[:, None] - 2 * x @ y.T + (y * y).sum(1)
    return np.exp(-squares / x.shape[1]) @ weights


def log_partition(x, weights, bias):
    logits = x @ weights.T + bias
    top = logits.max(axis=1)
    return top + np.log(np.exp(logits - top[:, None]).sum(axis=1))
