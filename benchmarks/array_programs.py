"""NumPy functions that reduce, change layouts or chain stencils, and should still read each input once."""

import numpy as np


def transpose_add(x, y):
    return y + x.T


def nchw_to_nhwc(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1))


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(x, gain, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5) * gain + bias


def column_sum(x):
    return x.sum(0)


def squared_distance(x, y):
    difference = x - y
    return (difference * difference).sum()


def atax(a, x):
    return (a @ x) @ a


def harris(image):
    """The corner response: Sobel gradients, then their products summed over three by three pixels."""
    along_rows, along_columns = image[:, 2:] - image[:, :-2], image[2:] - image[:-2]
    dx = along_rows[:-2] + 2 * along_rows[1:-1] + along_rows[2:]
    dy = along_columns[:, :-2] + 2 * along_columns[:, 1:-1] + along_columns[:, 2:]
    dxx, dyy, dxy = _window_sum(dx * dx), _window_sum(dy * dy), _window_sum(dx * dy)
    trace = dxx + dyy
    return dxx * dyy - dxy * dxy - 0.04 * trace * trace


def _window_sum(values):
    tall = values[:-2] + values[1:-1] + values[2:]
    return tall[:, :-2] + tall[:, 1:-1] + tall[:, 2:]


def to_planes(pixels, mean, scale):
    """Interleaved bytes become normalised planes, mirrored."""
    planes = np.flip(pixels, 2).transpose(0, 3, 1, 2).astype(np.float32)
    return np.ascontiguousarray((planes - mean[:, None, None]) * scale[:, None, None])


def joined_rms_norm(left, right):
    row = np.concatenate([left, right], axis=1)
    return row / np.sqrt((row * row).mean(axis=1, keepdims=True) + 1e-6)


def cosine(a, b):
    return (a * b).sum(-1) / np.sqrt((a * a).sum(-1) * (b * b).sum(-1))


def causal_softmax(scores):
    rows, columns = np.arange(scores.shape[1]), np.arange(scores.shape[2])
    return softmax(np.where(columns <= rows[:, None], scores, -np.inf))


def unsharp(image):
    padded = np.pad(image, 1)
    across = padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]
    return 2 * image - (across[:-2] + 2 * across[1:-1] + across[2:]) / 16


def channel_variance(x):
    return np.maximum(x, 0).var(axis=(0, 2, 3))


def cross_entropy(logits, targets):
    shifted = logits - logits.max(axis=1, keepdims=True)
    return (targets * (np.log(np.exp(shifted).sum(axis=1, keepdims=True)) - shifted)).sum(axis=1).mean()


def roughness(series):
    """For each of a few interleaved signals, its largest step around a closed loop."""
    signals = series.transpose(0, 2, 1)
    return np.abs(signals - np.roll(signals, 1, axis=2)).max(axis=2)
