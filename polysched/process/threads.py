"""Waiting for several things at once, such as runs of a compiler."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress


def side_by_side(actions: Sequence[Callable[[], object]]) -> None:
    """Run the first action on this thread, and each other on one of its own. Raises the first error once all are over.

    `concurrent.futures` would refuse to work for a handler of `atexit`.
    """
    errors: list[Exception] = []

    def run(action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=[action]) for action in actions[1:]]
    started = [thread for thread in threads if try_to_start(thread)]
    try:
        actions[0]()
        for thread in threads:
            if thread not in started:
                thread.run()
    finally:
        for thread in started:
            thread.join()
    if errors:
        raise errors[0]


def try_to_start(thread: threading.Thread) -> bool:
    """False where Python gives no further thread: at a limit of the system's, or while it exits."""
    with suppress(RuntimeError):
        thread.start()
        return True
    return False
