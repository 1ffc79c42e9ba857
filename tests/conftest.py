"""Fixtures for every test: a cache that is not the user's, and PyCUDA, which is the real one where there is a GPU."""

import importlib.util
import os
import tempfile

import pytest

from polysched.runtime import targets
from tests.support.stand_in.machine import stand_in


def pytest_configure(config):
    # Kept between runs and shared by workers: an entry's key covers all that went into it.
    os.environ.setdefault("POLYSCHED_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "polysched"))
    # Not kept: a record would change what `jit` does in the next run.
    records = tempfile.TemporaryDirectory()
    config.add_cleanup(records.cleanup)
    os.environ["POLYSCHED_TUNING_DIR"] = records.name


@pytest.fixture
def pycuda():
    """The package, with `driver` and `gpuarray` loaded and no context current."""
    if isinstance(targets.probe(), str) or importlib.util.find_spec("pycuda") is None:
        with stand_in() as package:
            yield package
    else:
        importlib.import_module("pycuda.gpuarray")
        yield importlib.import_module("pycuda")


@pytest.fixture
def gpuarray(pycuda):
    """`pycuda.gpuarray`, with the primary context current."""
    pycuda.driver.init()
    context = pycuda.driver.Device(0).retain_primary_context()
    context.push()
    yield pycuda.gpuarray
    context.pop()


@pytest.fixture(params=["sim", "cpu", "cuda"])
def target(request):
    """The name of each target in turn."""
    if request.param == "cuda":
        request.getfixturevalue("pycuda")
    return request.param
