"""Running another program, in a process that may fork meanwhile."""

import subprocess
from collections.abc import Sequence
from typing import IO

from polysched.process.forks import POSTPONED


def run_program(command: Sequence[str], given: IO[bytes] | None = None) -> subprocess.CompletedProcess[str]:
    """Run it on the file `given`, and take its output. No child gets a pipe's writing end, which would keep it open."""
    with POSTPONED:
        process = subprocess.Popen(
            command,
            stdin=given or subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
    with process:
        try:
            output, complaints = process.communicate()
        except BaseException:
            process.kill()
            raise
    return subprocess.CompletedProcess(command, process.returncode, output, complaints)
