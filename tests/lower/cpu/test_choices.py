"""The two sides of an `if` become one choice."""

import numpy as np

import polysched as ps


def checksum(data):
    state = 0xFFFF
    for byte in data:
        state ^= int(byte)
        for _ in range(8):
            if state & 1:
                state = (state >> 1) ^ 0xA001
            else:
                state >>= 1
    return state


def test_a_recurrence_chooses_once():
    module = ps.trace(checksum, "u8[N]").auto(target="cpu").compile(target="cpu")
    assert module.source.partition("_loops(")[2].count(" ? ") == 1
    for length in 0, 1, 131:
        data = np.random.default_rng(0).integers(0, 256, length, np.uint8)
        assert module(data) == checksum(data)
