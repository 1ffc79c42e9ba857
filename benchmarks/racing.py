"""One function timed on the GPU, beside its peers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import polysched as ps
from benchmarks import peers
from benchmarks.floors import Floor
from benchmarks.gpu import Gpu
from benchmarks.reporting import Row

Check = Callable[[str, np.ndarray], None]


def race(
    name: str,
    function: Callable[..., Any],
    inputs: Sequence[np.ndarray],
    check: Check,
    floor: Floor,
    gpu: Gpu,
    *,
    alone: bool = False,
) -> Row:
    """Each contender's result goes to `check` before it is timed. A function that runs `alone` has no peers."""
    arrays, ours = gpu.upload(inputs), ps.jit(function, target="cuda")

    def microseconds(contender: peers.Contender) -> float:
        check(contender.name, contender.fetch(contender.call()))
        return gpu.microseconds(contender.call, contender.wait)

    own = microseconds(peers.Contender("polysched", lambda: ours(*arrays), lambda y: y.get()))
    others = {} if alone else {peer.name: microseconds(peer) for peer in peers.contenders(function.__name__, inputs)}
    return {
        "Workload": name,
        "H100 floor, µs": floor.microseconds,
        "polysched, µs": own,
        **{f"{peer}, µs": others.get(peer, "" if alone else "absent") for peer in peers.NAMES},
        "Over floor": own / floor.microseconds,
        "Over best peer": own / min(others.values()) if others else "",
    }
