"""One row of the report, in a process of its own: `python -m benchmarks.gpu_report.worker JOB`.

The job is JSON. Each finding goes to its file at once, as a line of JSON, so a crash loses only what comes after it.
"""

import json
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from benchmarks import peers, turns
from benchmarks.contest import OURS, Check, Contender, Contest, WrongResult
from benchmarks.gpu import Gpu, find_gpu
from benchmarks.gpu_report.workloads import WORKLOADS


def findings(contest: Contest, gpu: Gpu, known: Collection[str]) -> Iterator[dict[str, Any]]:
    """The floor, our estimate, and each entrant's time that is not `known`. Only a failure of ours ends the row."""
    if contest.floor:
        yield {"floor": contest.floor.microseconds}
    for name, enter in contest.entrants.items():
        if name in known:
            continue
        turns.start_stage()
        yield {"trying": name}
        try:
            contender = enter()
            if contender and contender.estimate and name == OURS:
                estimate = contender.estimate()
                yield {"estimate": 1e6 * estimate.seconds} | ({} if contest.floor else {"floor": 1e6 * estimate.floor})
            time = _microseconds(name, contender, contest.check, gpu) if contender else "absent"
        except Exception as error:
            if name not in peers.EVERY:
                raise
            traceback.print_exc()
            time = "wrong" if isinstance(error, WrongResult) else "failed"
        yield {"times": {name: time}}


def _microseconds(name: str, contender: Contender, check: Check, gpu: Gpu) -> float:
    with nullcontext() if contender.takes_own_turns else turns.turn_on_gpu():
        result = contender.call()
        contender.wait(result)
        gpu.synchronize()
    check(name, contender.fetch(result))
    del result
    with turns.turn_on_gpu():
        return gpu.microseconds(contender.call, contender.wait)


def main(job: dict[str, Any]) -> None:
    turns.join(Path(job["lock"]), job["patience"])
    with find_gpu() as gpu, open(job["findings"], "w", encoding="utf-8") as file:
        assert gpu is not None
        try:
            for finding in findings(WORKLOADS[job["name"]](gpu, job["small"]), gpu, job["known"]):
                print(json.dumps(finding), file=file, flush=True)
            outcome = "done"
        except Exception as error:
            traceback.print_exc()
            outcome = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        print(json.dumps({"outcome": outcome}), file=file, flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
