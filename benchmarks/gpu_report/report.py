"""The report on disk: JSON, which a later run goes on from, and the table for docs/benchmarks.md."""

import hashlib
import json
import platform
import re
import shutil
import subprocess
import threading
from collections.abc import Iterator
from datetime import date
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from benchmarks import estimates, peers
from benchmarks.contest import OURS
from benchmarks.gpu import Gpu
from benchmarks.gpu_report.workloads import WORKLOADS
from benchmarks.reporting import cell
from polysched.runtime.cuda import devices, nvrtc

ROOT = Path(__file__).parents[2]
MEANINGLESS = "**These times are meaningless:** they are from a rehearsal, at small sizes or on the mock driver."

# A row has a "floor", our "estimate" and its "times" by contender, in µs.
# Once it has ended it has an "outcome": "done", or why not.
Row = dict[str, Any]


class Report:
    """Its files are named by all that a time depends on, so rows of other cards or other code are never mixed in."""

    def __init__(self, folder: Path, gpu: Gpu, small: bool, commit: str | None) -> None:
        self.setting = {
            "card": gpu.name,
            "driver": _driver(gpu),
            "nvrtc": nvrtc.version(),
            "python": platform.python_version(),
            **dict(_versions("pycuda", "torch", "jax")),
            "sources": _digest_of_sources(),
            "meaningless": small,
        }
        digest = hashlib.sha256(json.dumps(self.setting).encode()).hexdigest()[:8]
        self.path = folder / f"{re.sub(r'[^A-Za-z0-9]+', '-', gpu.name)}-{digest}.json"
        self.setting |= {"commit": commit or _commit(), "date": date.today().isoformat()}
        self.rows: dict[str, Row] = json.loads(self.path.read_bytes())["rows"] if self.path.exists() else {}
        self._lock = threading.Lock()

    def put(self, name: str, row: Row) -> None:
        with self._lock:
            rows = self.rows | {name: row}
            self.rows = {name: rows[name] for name in WORKLOADS if name in rows}
            draft = self.path.with_suffix(".draft")
            draft.write_text(json.dumps({**self.setting, "rows": self.rows}, indent=1) + "\n", encoding="utf-8")
            draft.replace(self.path)
            self.path.with_suffix(".md").write_text(self.markdown(), encoding="utf-8")

    def markdown(self) -> str:
        about = self.setting
        libraries = ", ".join(f"{name} {about[name]}" for name in ("nvrtc", "pycuda", "torch", "jax") if name in about)
        lines = [MEANINGLESS, ""] if about["meaningless"] else []
        lines += [f"{about['card']}, driver {about['driver']}, commit {about['commit']}; {libraries}. In µs.", ""]
        headings = ["Workload", "Floor", "Estimate", OURS, *peers.NAMES, "Best peer / ours", "Others"]
        table = [headings, ["---"] * len(headings), *(_cells(name, row) for name, row in self.rows.items())]
        lines += [f"| {' | '.join(cells)} |" for cells in table]
        timed = [row for row in self.rows.values() if "estimate" in row and OURS in row["times"]]
        agreement = estimates.agreement(estimates.beside(row["estimate"], row["times"][OURS]) for row in timed)
        return "\n".join([*lines, "", agreement, ""])


def _cells(name: str, row: Row) -> list[str]:
    times, outcome = row["times"], row.get("outcome", "unfinished")
    measured = [times[peer] for peer in peers.EVERY if isinstance(times.get(peer), float)]
    ratio = min(measured) / times[OURS] if measured else ""
    remarks = [f"{other} {cell(time)}" for other, time in times.items() if other not in (OURS, *peers.NAMES)]
    if outcome != "done":
        remarks.append(f"**{outcome}**".replace("|", "\\|"))
    numbers = [
        row.get("floor", ""),
        row.get("estimate", ""),
        *(times.get(who, "") for who in (OURS, *peers.NAMES)),
        ratio,
    ]
    return [name, *map(cell, numbers), ", ".join(remarks)]


def _driver(gpu: Gpu) -> str:
    release = f"CUDA {devices.driver_version()}"
    if gpu.is_mock or not shutil.which("nvidia-smi"):
        return f"for {release}"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return f"{subprocess.check_output(query, text=True).split()[0]} ({release})"


def _versions(*packages: str) -> Iterator[tuple[str, str]]:
    for package in packages:
        try:
            yield package, version(package)
        except PackageNotFoundError:
            continue


def _digest_of_sources() -> str:
    files = [path for folder in ("polysched", "benchmarks") for path in (ROOT / folder).rglob("*.*")]
    sources = sorted(path for path in files if path.suffix in (".py", ".cuh", ".h", ".cpp"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def _commit() -> str:
    if not (ROOT / ".git").exists():
        return "unknown"
    return subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()
