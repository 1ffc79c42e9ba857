"""The command line: `python -m benchmarks.gpu_report [workload...]`. docs/benchmarks.md describes it."""

import argparse
import os
import signal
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
            options.output.mkdir(parents=True, exist_ok=True)
            report = Report(options.output.absolute(), gpu, options.small or gpu.is_mock, options.commit)
    except (OSError, ToolError) as error:
        sys.exit(str(error))

    wanted = list(dict.fromkeys(options.names or WORKLOADS))
    unfinished = [name for name in wanted if "outcome" not in report.rows.get(name, {})]
    deadline = start + 60 * options.minutes - MARGIN_SECONDS
    left = Supervisor(report, options.jobs, options.patience, deadline).run(wanted if options.names else unfinished)

    print(f"\n{report.markdown()}")
    print(f"The figures are in {report.path} and {report.path.with_suffix('.md').name}, and the logs beside them.")
    if left:
        print(f"The time is up, with {len(left)} rows left: {' '.join(left)}")
    return int(any(report.rows.get(name, {}).get("outcome", "done") != "done" for name in wanted))


def positive(text: str) -> float:
    if not 0 < (number := float(text)) < 1e6:
        raise argparse.ArgumentTypeError(f"expected a positive number, not {text}")
    return number


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    description = "Check and time the workloads on the GPU. Rows that are named are measured again."
    parser = parser_for("benchmarks.gpu_report", description, WORKLOADS)
    jobs = min(max(len(os.sched_getaffinity(0)) // 2, 2), 8)
    parser.add_argument("--minutes", type=positive, default=10, help="when to stop (default: 10)")
    parser.add_argument("--jobs", type=int, choices=range(1, 33), default=jobs, metavar="N", help="rows at a time")
    parser.add_argument("--patience", type=positive, default=160, help="seconds for one contender (default: 160)")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-report", help="default: build/gpu-report")
    parser.add_argument("--commit", help="for a copy of the checkout that has no .git")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers end too, and their rows are kept.
    sys.exit(main())
