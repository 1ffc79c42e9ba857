"""Keeping a forked child able to run. It has all of its parent's locks and descriptors, but only one of its threads.

What takes a moment, such as a use of the cache, runs under `POSTPONED`, and a fork waits for its end. It also waits for
the imports that calls have begun, whose modules would stay locked in the child. What may take long is not waited for:
the module that owns such a lock gives the child a new one.
"""

import ast
import logging  # noqa: F401  Its handler of forks takes a lock that imports need. Registered first, it runs after ours.
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

ast.unparse(ast.Pass())  # From Python 3.14 on, its first call imports a module, and no fork would wait for that.

# Nothing that holds it may wait for another lock of this process, and so nothing may log or import.
POSTPONED = threading.Condition()
# Called just before each fork, under `POSTPONED`.
BEFORE_FORK: list[Callable[[], None]] = []

# The thread of each import that is under way.
_importers: list[int] = []


@contextmanager
def importing() -> Iterator[None]:
    """No other thread forks during the block. Unlike `POSTPONED`, any number of threads may be inside at once."""
    with POSTPONED:
        _importers.append(threading.get_ident())
    try:
        yield
    finally:
        with POSTPONED:
            _importers.remove(threading.get_ident())
            POSTPONED.notify_all()


def _prepare() -> None:
    POSTPONED.acquire()
    POSTPONED.wait_for(lambda: set(_importers) <= {threading.get_ident()})
    for action in BEFORE_FORK:
        action()


def _unlock_properties() -> None:
    """Before Python 3.12, a `cached_property` holds one lock, for all instances, while it computes a value."""
    modules = [module for name, module in sys.modules.items() if name.startswith("polysched.") and module]
    classes = {value for module in modules for value in vars(module).values() if issubclass(type(value), type)}
    for owner in classes:
        for member in vars(owner).values():
            if type(member) is cached_property:
                vars(member)["lock"] = threading.RLock()


os.register_at_fork(before=_prepare, after_in_parent=POSTPONED.release, after_in_child=POSTPONED.release)
if sys.version_info < (3, 12):
    os.register_at_fork(after_in_child=_unlock_properties)
