"""Run by `make wheel`, where only the wheel is installed: it has every file, runs a kernel and draws it."""

from pathlib import Path

import numpy as np

import polysched as ps

checkout, installed = Path(__file__).resolve().parents[1] / "polysched", Path(ps.__file__).resolve().parent
assert installed != checkout, "this is the checkout, not the wheel"
files = [path.relative_to(checkout) for path in checkout.rglob("*.*") if not path.name.endswith((".pyc", ".DS_Store"))]
missing = [str(path) for path in files if not (installed / path).exists()]
assert not missing, f"the wheel lacks {missing}"

x = np.linspace(-1, 1, 35, dtype=np.float32).reshape(5, 7)
program = ps.trace(lambda x: np.maximum(x, 0), x)
schedule = program.auto(target="sim")
module = schedule.compile(target="sim")
np.testing.assert_array_equal(module(x), np.maximum(x, 0))
assert all("<style>" in view._repr_html_() for view in (program, schedule, schedule.plot(), module))
print(f"The wheel has all {len(files)} files, and works without extras.")
