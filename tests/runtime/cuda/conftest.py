import pytest

from tests.support import libraries
from tests.support.device import on_gpu


@pytest.fixture
def first_gpu(pycuda):
    """Its primary context is current, as another library leaves it: unknown to PyCUDA."""
    with on_gpu(0):
        yield


@pytest.fixture
def library_named(monkeypatch):
    return lambda name: libraries.library(name, monkeypatch)


@pytest.fixture(params=["torch", "cupy", "interface", "dlpack"])
def library(request, first_gpu, library_named):
    """Each kind of device array in turn."""
    return library_named(request.param)
