"""Whole programs as people write them, for the time to the first result: k-means, and a GPT-2 forward pass."""

import numpy as np


def kmeans_by_means(points, centres, iterations=10):
    for _ in range(iterations):
        distances = np.linalg.norm(points[:, None, :] - centres[None, :, :], axis=2)
        labels = np.argmin(distances, axis=1)
        centres = np.array([points[labels == j].mean(axis=0) for j in range(len(centres))])
    return centres, labels


def kmeans_by_masks(points, centres, iterations=10):
    for _ in range(iterations):
        distances = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2)
        labels = distances.argmin(axis=1)
        members = (labels[:, None] == np.arange(len(centres))).astype(points.dtype)
        centres = members.T @ points / np.maximum(members.sum(axis=0), 1)[:, None]
    return centres, labels


def kmeans_in_place(points, start, iterations=20):
    centres = start.copy()
    for _ in range(iterations):
        distances = np.stack([np.sqrt(((points - centre) ** 2).sum(axis=1)) for centre in centres], axis=1)
        labels = np.argmin(distances, axis=1)
        for j in range(len(centres)):
            if np.any(labels == j):
                centres[j] = points[labels == j].mean(axis=0)
    return centres, labels


def kmeans_by_loops(points, start, iterations=10):
    count, width = points.shape
    centres = start.copy()
    labels = np.zeros(count, np.int64)
    for _ in range(iterations):
        sums = np.zeros_like(centres)
        sizes = np.zeros(len(centres), np.int64)
        for i in range(count):
            nearest, least = 0, np.inf
            for j in range(len(centres)):
                distance = 0.0
                for d in range(width):
                    distance += (points[i, d] - centres[j, d]) ** 2
                if distance < least:
                    nearest, least = j, distance
            labels[i] = nearest
            sizes[nearest] += 1
            for d in range(width):
                sums[nearest, d] += points[i, d]
        for j in range(len(centres)):
            if sizes[j] > 0:
                centres[j] = sums[j] / sizes[j]
    return centres, labels


def kmeans_inputs(clusters=8):
    points = np.random.default_rng(0).normal(size=(1000, 4))
    return points, points[:clusters].copy()


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def softmax(x):
    powers = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return powers / np.sum(powers, axis=-1, keepdims=True)


def layer_norm(x, gain, bias):
    centred = x - np.mean(x, axis=-1, keepdims=True)
    return gain * centred / np.sqrt(np.var(x, axis=-1, keepdims=True) + 1e-5) + bias


def self_attention(x, w_in, b_in, w_out, b_out, heads):
    queries, keys, values = (np.split(part, heads, axis=-1) for part in np.split(x @ w_in + b_in, 3, axis=-1))
    mask = (1 - np.tri(len(x), dtype=x.dtype)) * -1e10
    mixed = [softmax(q @ k.T / np.sqrt(q.shape[-1]) + mask) @ v for q, k, v in zip(queries, keys, values, strict=True)]
    return np.hstack(mixed) @ w_out + b_out


def block(x, weights, heads):
    g1, b1, w_in, b_in, w_out, b_out, g2, b2, w_up, b_up, w_down, b_down = weights
    x = x + self_attention(layer_norm(x, g1, b1), w_in, b_in, w_out, b_out, heads)
    return x + gelu(layer_norm(x, g2, b2) @ w_up + b_up) @ w_down + b_down


def gpt2(tokens, embedding, positions, gain, bias, *weights, heads=12):
    x = embedding[tokens] + positions[: len(tokens)]
    for first in range(0, len(weights), 12):
        x = block(x, weights[first : first + 12], heads)
    return layer_norm(x, gain, bias) @ embedding.T


def gpt2_inputs(layers=12, width=192, tokens=32, words=500):
    generator = np.random.default_rng(0)
    w = width
    shapes = [(w,), (w,), (w, 3 * w), (3 * w,), (w, w), (w,), (w,), (w,), (w, 4 * w), (4 * w,), (4 * w, w), (w,)]
    shapes = [(words, w), (64, w), (w,), (w,), *shapes * layers]
    return generator.integers(words, size=tokens), *(generator.normal(0, 0.1, s).astype(np.float32) for s in shapes)
