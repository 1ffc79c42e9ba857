"""PyTorch can compile what the GPU report gives it as a peer."""

import numpy as np
import pytest
import torch

from benchmarks import time_peers
from benchmarks.time_loops import WORKLOADS


@pytest.mark.parametrize("name", time_peers.BODIES)
def test_a_time_step_is_one_graph(name):
    body, steps = time_peers.BODIES[name]
    *expected, _ = WORKLOADS[name].inputs(11)
    tensors = [torch.tensor(x) for x in expected]
    WORKLOADS[name].function(*expected, steps)
    torch.compile(lambda *arrays: body(time_peers.put_in_place, *arrays), backend="aot_eager", fullgraph=True)(*tensors)
    np.testing.assert_allclose([tensor.numpy() for tensor in tensors], expected, atol=1e-6)
