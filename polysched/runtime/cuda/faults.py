"""The words in which kernels report bad data, such as an index out of bounds, and reading them."""

import ctypes
import threading

from polysched.errors import data_error
from polysched.runtime.cuda.driver import DEFAULT_STREAM, call
from polysched.runtime.cuda.pool import Lease, Pool
from polysched.runtime.cuda.staging import download

# What a program may report. A kernel leaves n in the word for message n - 1.
Messages = tuple[str, ...]
WORD_BYTES = 4


def clear(word: int, stream: int) -> None:
    call("cuMemsetD32Async", word, 0, 1, stream)


def check(word: int, messages: Messages, stream: int) -> None:
    """Waits for the stream. If the word holds a fault, clears it and raises `DataError`."""
    number = ctypes.c_int32()
    download(ctypes.addressof(number), word, WORD_BYTES, stream)
    if number.value:
        clear(word, stream)
        call("cuStreamSynchronize", stream)
        raise data_error(messages[number.value - 1])


class FaultWords:
    """Those of the calls in one context that return before their kernels have run. The context must be current."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._lock = pool, threading.Lock()
        self._words: dict[Messages, Lease] = {}
        self._unread: set[Messages] = set()
        self._captured: set[Messages] = set()

    @property
    def are_unread(self) -> bool:
        return bool(self._unread or self._captured)

    def has_word(self, messages: Messages) -> bool:
        return messages in self._words

    def word(self, messages: Messages) -> Lease:
        if messages not in self._words:
            word = self._pool.lease(WORD_BYTES, "the fault word")
            clear(word, DEFAULT_STREAM)
            call("cuStreamSynchronize", DEFAULT_STREAM)  # Kernels on any stream may write it.
            self._words.setdefault(messages, word)
        return self._words[messages]

    def expect(self, messages: Messages, captured: bool) -> None:
        """Kernels that may write this word have been queued. If they were `captured`, they may run at any time."""
        with self._lock:
            (self._captured if captured else self._unread).add(messages)

    def synchronize(self) -> None:
        """Wait for all of the context's work, and raise `DataError` for one fault. Others wait for the next time."""
        with self._lock:
            due, self._unread = self._unread | self._captured, set()
        try:
            call("cuCtxSynchronize")
            while due:
                messages = due.pop()
                check(self._words[messages], messages, DEFAULT_STREAM)
        finally:
            with self._lock:
                self._unread |= due
