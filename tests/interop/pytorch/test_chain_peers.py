"""The chains' peers in PyTorch compute what our programs do. On the host they run eagerly, and nothing is timed."""

import pytest
import torch

from benchmarks import chain_peers
from benchmarks.chains import WORKLOADS


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", WORKLOADS)
def test_each_peer_passes_the_check(name, monkeypatch):
    monkeypatch.setattr(chain_peers, "inductor", lambda function: function)
    workload = WORKLOADS[name]
    name, inputs = workload.function.__name__, workload.inputs(small=True)
    check, tensors = workload.checker(inputs), list(map(torch.from_numpy, inputs))
    peers = chain_peers.entrants(name, inputs)
    functions = [chain_peers.plain(name, torch, tensors, compiled=False)]
    functions += [chain_peers.by_sdpa(name, "MATH", torch, tensors)] if "SDPA flash" in peers else []
    functions += [chain_peers.by_flex(name, torch, tensors)] if "flex_attention" in peers else []
    for function in functions:
        check("PyTorch", function(*tensors).numpy())
