"""Running a plan on a GPU. Start reading at `calls.py`."""

from polysched.runtime.cuda.calls import run
from polysched.runtime.cuda.sessions import release_memory, synchronize

__all__ = ["release_memory", "run", "synchronize"]
