"""What tests can ask of the mock driver, and tell it."""

import ctypes
from functools import cache

from polysched.runtime.cuda.first_gpu import DRIVER_LIBRARY


@cache
def library():
    """The mock, or None if the driver is NVIDIA's or is missing."""
    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return None
    if not hasattr(driver, "mockCount"):
        return None
    driver.mockCount.restype, driver.mockTakeLacking.restype = ctypes.c_long, ctypes.c_char_p
    driver.mockSet.argtypes = ctypes.c_char_p, ctypes.c_long
    return driver


def take_lacking():
    """A line for each instruction or call that the mock has been asked for and lacks, since this was last called."""
    return library().mockTakeLacking().decode() if library() else ""


class Mock:
    """`mock[name]` is how much a count has grown since this was made. README.md lists the counts and the settings."""

    COUNTS = "bytes", "bytes copied to the host", "contexts", "executable graphs", "graphs", "loads", "modules"
    CALLS = "cuCtxSynchronize", "cuFuncSetBlockShape", "cuGraphLaunch", "cuLaunchKernel", "cuMemAlloc"

    def __init__(self):
        self._settings = []
        self._start = {name: self.total(name) for name in (*self.COUNTS, *self.CALLS, "queued")}

    def total(self, name):
        return library().mockCount(name.encode())

    def __getitem__(self, name):
        return self.total(name) - self._start[name]

    def set(self, name, value):
        """Change a setting, or make the driver's function of this name fail with a status."""
        self._settings.append(name)
        library().mockSet(name.encode(), value)

    def restore(self):
        while self._settings:
            library().mockSet(self._settings.pop().encode(), -1)
