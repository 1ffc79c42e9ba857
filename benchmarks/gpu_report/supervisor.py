"""Running each row in a process of its own, several at a time, until the time is up."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import peers
from benchmarks.gpu_report.report import ROOT, Report, Row
from benchmarks.reporting import cell

WORKER = [sys.executable, "-m", "benchmarks.gpu_report.worker"]
POLL_SECONDS = 0.05


@dataclass
class Supervisor:
    """A row that the `deadline` or Ctrl-C cuts short gets no outcome. It never replaces a finished one."""

    report: Report
    jobs: int
    patience: float
    deadline: float
    _interrupted: threading.Event = field(default_factory=threading.Event)

    def run(self, names: Sequence[str]) -> list[str]:
        """Goes on with each row, or starts it again if it has an outcome. Returns those that it has not finished."""
        with ThreadPoolExecutor(self.jobs) as pool:
            rows = [pool.submit(self._run_row, name) for name in names]
            try:
                while wait(rows, POLL_SECONDS).not_done:  # A wait without an end could sleep through Ctrl-C.
                    continue
            finally:
                self._interrupted.set()
        return [name for name, finished in zip(names, rows, strict=True) if not finished.result()]

    def _is_over(self) -> bool:
        return self._interrupted.is_set() or time.monotonic() > self.deadline

    def _run_row(self, name: str) -> bool:
        earlier = self.report.rows.get(name)
        row: Row = earlier if earlier and "outcome" not in earlier else {"times": {}}
        while "outcome" not in row and not self._is_over():
            row = self._after_worker(name, row)
        if "outcome" in row or (row["times"] and "outcome" not in (earlier or {})):
            self.report.put(name, row)
            times = ", ".join(f"{who} {cell(value)}" for who, value in row["times"].items())
            print(f"{name}: {row.get('outcome', 'unfinished')}. {times}", flush=True)
        return "outcome" in row

    def _after_worker(self, name: str, row: Row) -> Row:
        """The row with one more process's findings."""
        folder = self.report.path.parent
        with tempfile.NamedTemporaryFile("r", encoding="utf-8") as findings:
            job = {
                "name": name,
                "small": self.report.setting["meaningless"],
                "known": list(row["times"]),
                "findings": findings.name,
                "lock": str(folder / "gpu.lock"),
                "patience": self.patience,
            }
            status = self._status_of([*WORKER, json.dumps(job)], folder / "logs" / f"{name}.txt")
            row = dict(row)
            for finding in map(json.loads, findings):
                row |= {**finding, "times": row["times"] | finding.get("times", {})}
        return _concluded(row, status)

    def _status_of(self, command: list[str], log: Path) -> int | None:
        """None if the run was over first."""
        # The references and the peers' compilers get their share of the cores, and leave the others' launches theirs.
        threads = str(max(len(os.sched_getaffinity(0)) // self.jobs, 1))
        limits = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"], threads)
        log.parent.mkdir(exist_ok=True)
        with log.open("a") as output:
            worker = subprocess.Popen(
                command, stdout=output, stderr=output, cwd=ROOT, env=os.environ | limits, start_new_session=True
            )
        while (status := worker.poll()) is None and not self._is_over():
            time.sleep(POLL_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)  # With the compilers that it has started.
        worker.wait()
        return status


def _concluded(row: Row, status: int | None) -> Row:
    """The row, with what its worker's exit `status` adds. That is None if the run was over first."""
    row = dict(row)
    trying = row.pop("trying", None)
    if status is None:
        return row
    if "outcome" in row:
        if status and row["outcome"] == "done":
            row["outcome"] = f"ended with status {status}"
        return row

    death = "hung" if status == -signal.SIGALRM else f"crashed with status {status}"
    if trying in peers.EVERY and trying not in row["times"]:
        row["times"] = row["times"] | {trying: death}  # Another worker goes on with the other peers.
    else:
        row["outcome"] = death
    return row
