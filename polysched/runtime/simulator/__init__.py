"""Runs CUDA source on the host: the same text, compiled by the host's C++ compiler against `device.h`."""

from polysched.runtime.simulator.library import BoundKernel, Counts, Library, Region, load_library

__all__ = ["BoundKernel", "Counts", "Library", "Region", "load_library"]
