"""Checks a call's arguments, compiles the source, and launches it on a GPU or on the host."""

from polysched.runtime.cuda import release_memory, synchronize
from polysched.runtime.host.launch import Traffic
from polysched.runtime.module import Module
from polysched.runtime.nvrtc import Resources
from polysched.runtime.targets import default_device, resolve_target

__all__ = ["Module", "Resources", "Traffic", "default_device", "release_memory", "resolve_target", "synchronize"]
