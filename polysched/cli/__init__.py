"""The command line: `polysched show | emit | run | doctor | install-pycuda`. docs/cli.md describes it."""

import io
import os
import sys
import tempfile
from collections.abc import Sequence

from polysched.cli.options import parse
from polysched.errors import ArgumentError, Error, InternalError
from polysched.testing import reproducer

__all__ = ["main"]

REFUSED, OUR_FAULT, INTERRUPTED, PIPE_CLOSED = 1, 70, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Wrong usage raises `SystemExit(2)`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = parse(argv)
    try:
        status: int = options.command(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except OSError as error:
        return _fail(REFUSED, f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        return _fail(REFUSED, "out of memory")
    except Exception as error:
        message = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        if isinstance(error, Error) and not isinstance(error, InternalError):
            return _fail(REFUSED, message)
        return _fail(OUR_FAULT, f"{message}\nThis is a fault in polysched. {_evidence(error)}")
    return status


def _evidence(error: Exception) -> str:
    try:
        text = reproducer(error)
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", prefix="polysched-", suffix=".py", delete=False
        ) as file:
            file.write(text)
    except (ArgumentError, OSError) as failure:
        return f"Please report it with this command. No reproducer was written: {failure}"
    return f"Please report it with {file.name}, which repeats it."


def _fail(status: int, message: str) -> int:
    print(f"polysched: {message}", file=sys.stderr)
    return status
