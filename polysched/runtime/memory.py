"""Giving back the memory that is kept for later calls."""

from polysched.runtime.cuda.context_state import release_device_memory
from polysched.runtime.host.support import release_kept_memory


def release_memory() -> None:
    """Free the memory, on the GPU and on the host, and the graphs that are kept for later calls, for others to use."""
    release_device_memory()
    release_kept_memory()
