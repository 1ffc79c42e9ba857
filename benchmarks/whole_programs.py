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


def linear(x, weight, bias):
    return x @ weight + bias


def self_attention(x, inward, outward, heads):
    queries, keys, values = (np.split(part, heads, axis=-1) for part in np.split(linear(x, **inward), 3, axis=-1))
    mask = (1 - np.tri(len(x), dtype=x.dtype)) * -1e10
    mixed = [softmax(q @ k.T / np.sqrt(q.shape[-1]) + mask) @ v for q, k, v in zip(queries, keys, values, strict=True)]
    return linear(np.hstack(mixed), **outward)


def gpt2(tokens, model, heads=12):
    x = model["words"][tokens] + model["positions"][: len(tokens)]
    for layer in model["layers"]:
        x = x + self_attention(layer_norm(x, **layer["first_norm"]), **layer["attention"], heads=heads)
        x = x + linear(gelu(linear(layer_norm(x, **layer["second_norm"]), **layer["up"])), **layer["down"])
    return layer_norm(x, **model["last_norm"]) @ model["words"].T


def gpt2_inputs(layers=12, width=96, tokens=16, words=200):
    generator = np.random.default_rng(0)

    def drawn(*shape):
        return generator.normal(0, 0.1, shape).astype(np.float32)

    def norm():
        return {"gain": 1 + drawn(width), "bias": drawn(width)}

    def dense(inputs, outputs):
        return {"weight": drawn(inputs, outputs), "bias": drawn(outputs)}

    def layer():
        attention = {"inward": dense(width, 3 * width), "outward": dense(width, width)}
        up, down = dense(width, 4 * width), dense(4 * width, width)
        return {"first_norm": norm(), "attention": attention, "second_norm": norm(), "up": up, "down": down}

    model = {"words": drawn(words, width), "positions": drawn(64, width), "last_norm": norm()}
    return generator.integers(words, size=tokens), model | {"layers": [layer() for _ in range(layers)]}
