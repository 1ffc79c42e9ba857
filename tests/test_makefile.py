"""The Makefile takes a failure of its probe for a machine with no GPU, so a fault in the probe would go unseen."""

import re
from pathlib import Path

from tests.support.machines import python


def test_the_probe_for_a_gpu_runs():
    (script,) = re.findall(r"^HAS_GPU := .* -c '(.*)'$", (Path(__file__).parents[1] / "Makefile").read_text(), re.M)
    done = python("-c", script)
    assert done.stderr == ""
