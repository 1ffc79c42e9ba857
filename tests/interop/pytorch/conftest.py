import pytest
import torch

from polysched.interop.pytorch import backend


@pytest.fixture(autouse=True)
def afresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    backend.graphs.clear()
