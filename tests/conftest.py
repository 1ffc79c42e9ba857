"""Fixtures for every test: a cache that is not the user's, and a GPU, which may be the mock in tests/driver."""

import functools
import gc
import os
import tempfile

import pytest

import polysched as ps
from polysched.runtime.cuda import devices, driver
from polysched.runtime.cuda.contexts import current_context
from tests.driver import control


def pytest_configure(config):
    # Kept between runs and shared by workers: an entry's key covers all that went into it.
    os.environ.setdefault("POLYSCHED_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "polysched"))
    # Tests are to run `auto` itself, and what they see logged must not depend on the machine's speed.
    os.environ.update(POLYSCHED_CACHE_SCHEDULES="0", POLYSCHED_PROGRESS_SECONDS="inf")
    # Nor may what `auto` chooses for the host. A test that is about the processor names its own.
    ps.Host.present = staticmethod(ps.Host)
    # Not kept: a record would change what `jit` does in the next run.
    records = tempfile.TemporaryDirectory()
    config.add_cleanup(records.cleanup)
    os.environ["POLYSCHED_TUNING_DIR"] = records.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The marks by which `make test` sends a test to the GPU or to the mock follow from its fixtures."""
    for item in items:
        if "mock" in item.fixturenames:
            item.add_marker("mock")
        if "pycuda" in item.fixturenames or item.get_closest_marker("mock"):
            item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("mock") and not control.library():
        pytest.skip("needs the mock driver: use `make test`, or tests/driver/run")
    if item.get_closest_marker("gpu") and isinstance(devices.probe(), str):
        pytest.skip("needs a GPU or the mock driver: use `make test`, or tests/driver/run")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test fails if the mock lacked something, even if the test expected an error."""
    try:
        return (yield)
    finally:
        if lacking := control.take_lacking():
            pytest.fail(lacking)


@pytest.fixture(autouse=True)
def no_hidden_fault(caplog):
    """`auto` gets round a fault of ours with a plainer schedule. A test that plants one takes it out of the log."""
    yield
    faults = [record for record in caplog.get_records("call") if "because of a fault in polysched" in record.msg]
    assert not faults, caplog.handler.format(faults[0])


@pytest.fixture
def pycuda():
    """The package, with `driver` and `gpuarray` loaded. No context is current, before the test or after it."""
    driver.start()
    import pycuda.gpuarray

    while current_context():  # PyTorch and CuPy leave theirs.
        driver.call("cuCtxPopCurrent")
    yield pycuda
    assert not current_context() and pycuda.driver.Context.get_current() is None
    ps.synchronize()


@functools.cache
def primary_context():
    """Kept for good: when PyCUDA drops one, the driver is left with it current."""
    return driver.pycuda().Device(0).retain_primary_context()


@pytest.fixture
def gpuarray(pycuda):
    """`pycuda.gpuarray`, with the first GPU's primary context current."""
    context = primary_context()
    context.push()
    yield pycuda.gpuarray
    context.pop()


@pytest.fixture
def mock(pycuda):
    """The mock's counts and settings, in a process that holds nothing spare from earlier tests."""
    gc.collect()
    ps.synchronize()
    ps.release_memory()
    yield (controls := control.Mock())
    controls.restore()


@pytest.fixture(params=["sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    """The name of each target in turn."""
    return request.param
