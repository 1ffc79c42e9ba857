"""Runs CUDA source on the host: the same text, compiled by the host's C++ compiler against `device.h`."""
