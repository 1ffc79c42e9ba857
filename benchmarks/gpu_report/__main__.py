"""The command line: `python -m benchmarks.gpu_report [workload...]`. docs/benchmarks.md describes it."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu import find_gpu
from benchmarks.gpu_report.report import ROOT, Report
from benchmarks.gpu_report.supervisor import Supervisor
from benchmarks.gpu_report.workloads import WORKLOADS
from benchmarks.options import parser_for
from polysched import ToolError

# The last seconds are for ending the workers and writing the files.
MARGIN_SECONDS = 10


def main(arguments: Sequence[str] | None = None) -> int:
    """1 if a row has failed, and else 0, even if some are left for the next run."""
    start, options = time.monotonic(), _parse(arguments)
    try:
        with find_gpu() as gpu:
            if gpu is None:
                sys.exit("There is no GPU. To rehearse on the mock driver, run: tests/driver/run make gpu-report")
            report = Report(options.output, gpu, options.small or gpu.is_mock, options.commit)
    except ToolError as error:
        sys.exit(str(error))
    options.output.mkdir(parents=True, exist_ok=True)

    for name in options.names:
        report.rows.pop(name, None)
    wanted = options.names or list(WORKLOADS)
    deadline = start + 60 * options.minutes - MARGIN_SECONDS
    Supervisor(report, options.jobs, options.patience, deadline).run(_unfinished(report, wanted))

    print(f"\n{report.markdown()}")
    print(f"The figures are in {report.path} and {report.path.with_suffix('.md').name}, and the logs beside them.")
    if left := _unfinished(report, wanted):
        print(f"The time is up, with {len(left)} rows left. Another run goes on with them.")
    return int(any(report.rows.get(name, {}).get("outcome", "done") != "done" for name in wanted))


def _unfinished(report: Report, names: Sequence[str]) -> list[str]:
    return [name for name in names if "outcome" not in report.rows.get(name, {})]


def _positive(text: str) -> float:
    if not 0 < (number := float(text)) < 1e6:
        raise ValueError(text)
    return number


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    description = "Check and time the workloads on the GPU. Rows that are named are measured again."
    parser = parser_for("benchmarks.gpu_report", description, WORKLOADS)
    jobs = min(max(len(os.sched_getaffinity(0)) // 2, 2), 8)
    parser.add_argument("--minutes", type=_positive, default=10, help="when to stop (default: 10)")
    parser.add_argument("--jobs", type=int, choices=range(1, 33), default=jobs, metavar="N", help="rows at a time")
    parser.add_argument("--patience", type=_positive, default=160, help="seconds for one contender (default: 160)")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-report", help="default: build/gpu-report")
    parser.add_argument("--commit", help="for a copy of the checkout that has no .git")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    sys.exit(main())
