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

from benchmarks.gpu_report.report import ROOT, Report, Row
from benchmarks.reporting import cell

WORKER = [sys.executable, "-m", "benchmarks.gpu_report.worker"]
POLL_SECONDS = 0.05


@dataclass
class Supervisor:
    """A row that the `deadline` or Ctrl-C cuts short keeps the times that it has, and gets no outcome."""

    report: Report
    jobs: int
    patience: float
    deadline: float
    _interrupted: threading.Event = field(default_factory=threading.Event)

    def run(self, names: Sequence[str]) -> None:
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(self.jobs) as pool:
            rows = [pool.submit(self._run_row, name, Path(folder)) for name in names]
            try:
                while wait(rows, POLL_SECONDS).not_done:  # A wait without an end could sleep through Ctrl-C.
                    continue
            finally:
                self._interrupted.set()
        for row in rows:
            row.result()

    def _is_over(self) -> bool:
        return self._interrupted.is_set() or time.monotonic() > self.deadline

    def _run_row(self, name: str, folder: Path) -> None:
        if self._is_over():
            return
        row: Row = self.report.rows.get(name, {"times": {}})
        findings, log = folder / f"{name}.jsonl", self.report.path.parent / "logs" / f"{name}.txt"
        findings.touch()
        job = {
            "name": name,
            "small": self.report.setting["meaningless"],
            "known": list(row["times"]),
            "findings": str(findings),
            "lock": str(folder / "gpu"),
            "patience": self.patience,
        }
        status = self._status_of([*WORKER, json.dumps(job)], log)

        for finding in map(json.loads, findings.read_text(encoding="utf-8").splitlines()):
            row = {**row, **finding, "times": row["times"] | finding.get("times", {})}
        if "outcome" not in row and status is not None:
            row = {**row, "outcome": "hung" if status == -signal.SIGALRM else f"crashed with status {status}"}
        elif status and row["outcome"] == "done":
            row = {**row, "outcome": f"ended with status {status}"}
        self.report.put(name, row)
        times = ", ".join(f"{who} {cell(value)}" for who, value in row["times"].items())
        print(f"{name}: {row.get('outcome', 'unfinished')}. {times}", flush=True)

    def _status_of(self, command: list[str], log: Path) -> int | None:
        """None if the run was over first."""
        # The references and the peers' compilers get their share of the cores, and leave the others' launches theirs.
        threads = str(max(len(os.sched_getaffinity(0)) // self.jobs, 1))
        limits = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"], threads)
        log.parent.mkdir(exist_ok=True)
        with log.open("w") as output:
            worker = subprocess.Popen(
                command, stdout=output, stderr=output, cwd=ROOT, env=os.environ | limits, start_new_session=True
            )
        while (status := worker.poll()) is None and not self._is_over():
            time.sleep(POLL_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)  # With the compilers that it has started.
        worker.wait()
        return status
