"""Steps that release 0.1.0 saved still replay, and give the right results.

Each file in `steps` is the text of `schedule.steps.to_json()`, as commit b18651c wrote it when it was unpacked with
`git archive` and run on `programs.py`. The files stand for what users have stored, so they are never regenerated or
edited: if one fails, polysched is at fault.

A file is named `<case>-<gpu or host>-<how>.json`, where `how` begins with `auto` or `hand`. The `auto_ordered` ones
come from `reassociate=False`, which shaped the steps but had no field in the file. That release had no `fastmath`.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.released.programs import CASES, row_sums

FOLDER = Path(__file__).parent / "steps"

RELEASED_STEPS = {
    "accumulate", "adopt", "assume", "bind", "branch", "carry", "compute_at", "distribute", "flatten", "fuse",
    "fuse_rows", "inline", "locate", "map_elementwise", "map_rows", "map_tiles", "map_warps", "mark_scalars", "merge",
    "move", "overlap", "pack", "pipeline", "preserve", "privatize", "reduce", "reorder", "reverse", "shift", "skew",
    "snapshot", "split", "split_reduction", "split_tail", "stage", "tensorize", "tile", "tile_time", "unroll",
    "vectorize", "write_out",
}  # fmt: skip

# The others ask for the threads of a block, or for memory on chip.
HOST_STEPS = {
    "accumulate", "adopt", "assume", "bind", "branch", "carry", "compute_at", "distribute", "flatten", "fuse",
    "fuse_rows", "inline", "locate", "mark_scalars", "merge", "move", "overlap", "preserve", "privatize", "reduce",
    "reorder", "reverse", "shift", "skew", "snapshot", "split", "split_reduction", "split_tail", "tile", "tile_time",
    "unroll", "vectorize", "write_out",
}  # fmt: skip

OPTIONS = {
    "assume": {"least", "most", "multiple"},
    "branch": {"by", "most"},
    "distribute": {"before"},
    "flatten": {"name"},
    "fuse_rows": {"rows"},
    "map_elementwise": {"block", "thread", "step", "loop"},
    "map_rows": {"block", "thread", "step", "fast", "align"},
    "map_tiles": {"step", "unroll"},
    "map_warps": {"block", "warp", "lane", "step"},
    "mark_scalars": {"coincident"},
    "merge": {"name"},
    "move": {"before", "after"},
    "overlap": {"tile", "halo", "ahead"},
    "pipeline": {"blocks"},
    "shift": {"statements"},
    "skew": {"by", "factor"},
    "split": {"names"},
    "split_tail": {"width"},
    "stage": {"scope", "at"},
    "tensorize": {"warps", "depth", "stages", "instruction"},
    "tile_time": {"tile", "halo", "ahead"},
    "vectorize": {"width"},
}


def saved_steps(pattern):
    steps = []
    for path in FOLDER.glob(pattern):
        steps += json.loads(path.read_text())["steps"]
    return steps


@pytest.mark.parametrize("where", ["sim", "cpu"])
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.json")), ids=lambda path: path.stem)
def test_saved_steps_replay_and_give_pythons_answer(path, where):
    case = CASES[path.stem.split("-")[0]]
    schedule = case.trace().replay(path.read_text())
    assert json.loads(schedule.steps.to_json())["device"].items() >= json.loads(path.read_text())["device"].items()
    case.check(schedule.compile(target=where))


@pytest.mark.parametrize("where", ["sim", "cpu"])
@pytest.mark.parametrize("side", ["gpu", "host"])
def test_steps_saved_without_reassociation_still_add_in_the_sources_order(side, where):
    schedule = CASES["row_sums"].trace().replay((FOLDER / f"row_sums-{side}-auto_ordered.json").read_text())
    x, y = CASES["row_sums"].arguments()
    x /= 7  # Sums of multiples of 1/64 would be exact in any order.
    expected = y.copy()
    row_sums(x, expected)
    schedule.compile(target=where)(x, y)
    np.testing.assert_array_equal(y, expected)


def test_the_files_hold_every_step_of_the_release():
    assert len(RELEASED_STEPS) == 41
    assert {step["name"] for step in saved_steps("*-gpu-*.json")} == RELEASED_STEPS
    assert {step["name"] for step in saved_steps("*-host-*.json")} == HOST_STEPS


def test_the_files_hold_every_option_of_the_release():
    found = {}
    for step in saved_steps("*.json"):
        for option in step["options"]:
            found.setdefault(step["name"], set()).add(option)
    assert found == OPTIONS
