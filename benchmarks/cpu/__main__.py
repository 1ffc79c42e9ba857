"""The command line: `python -m benchmarks.cpu [case or situation...]`."""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from statistics import geometric_mean

import polysched as ps
from benchmarks.cpu import roofline
from benchmarks.cpu.cases import CASES, Case
from benchmarks.cpu.racing import FASTMATH, OURS, PEERS, race
from benchmarks.cpu.situations import SITUATIONS, blas_kernels
from benchmarks.estimates import RATIO, agreement, estimate_of
from benchmarks.options import parser_for
from benchmarks.reporting import Row, print_table
from polysched.process.machine import usable_cores

CONTENDERS = OURS, "NumPy", "Numba", "Numba, parallel", "JAX", "torch.compile"
SPEED = "Best peer / ours"
# Some images set these, and so hold OpenBLAS to the kernels of an older processor.
_HOLDING_BACK = "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for("benchmarks.cpu", 'Time target "cpu" beside its peers.', [*CASES, *SITUATIONS])
    parser.add_argument("--fastmath", action="store_true", help="also time polysched with fastmath=True")
    options = parser.parse_args(arguments)
    names, small = options.names or [*CASES, *SITUATIONS], options.small

    peers = [package for package in PEERS if find_spec(package)]
    print(f"{usable_cores()} cores, with {', '.join(f'{x} {version(x)}' for x in ['numpy', *peers])}.")
    if missing := [package for package in PEERS if package not in peers]:
        print(f"Not installed: {', '.join(missing)}. The extra `benchmark` has them.")
    print(roof := roofline.measure(small))

    if cases := [CASES[name] for name in names if name in CASES]:
        rows = (_row(case, peers, roof, small, options.fastmath) for case in cases)
        print(f"\n{verdict(print_table('The host, in ms', rows))}")
    print(f"The BLAS: {blas_kernels()}.\n")
    for name in names:
        if name in SITUATIONS:
            print(SITUATIONS[name](small), flush=True)


def _row(case: Case, peers: Sequence[str], roof: roofline.Roofline, small: bool, fastmath: bool) -> Row:
    inputs = case.inputs(small)
    found = race(case, inputs, peers, small, fastmath)
    seconds = {who: x for who, x in found.items() if isinstance(x, float)}
    ours, best = seconds[OURS], min(seconds.keys() - {OURS, FASTMATH}, key=seconds.__getitem__)
    estimate = estimate_of(ps.jit(case.function, target="cpu"), inputs)
    return {
        "Case": case.name,
        **{who: 1e3 * seconds[who] if who in seconds else found.get(who, "absent") for who in CONTENDERS},
        "Best peer": best.partition(",")[0].partition(".")[0],
        SPEED: seconds[best] / ours,
        "Share of the roof": f"{roof.seconds(estimate.compulsory) / ours:.0%}",
        RATIO: estimate.seconds / ours,
        **({"Over fastmath": ours / seconds[FASTMATH]} if fastmath else {}),
    }


def verdict(rows: Sequence[Row]) -> str:
    speed, worst = geometric_mean(row[SPEED] for row in rows), min(rows, key=lambda row: row[SPEED])
    lines = [
        f"Speed over that of each row's best peer, geometric mean of {len(rows)}: {speed:.2f} (target 3).",
        f"The worst row is {worst['Case']}: {worst[SPEED]:.2f} (target 0.9).",
        agreement(rows),
    ]
    if "Over fastmath" in worst:
        cost = geometric_mean(row["Over fastmath"] for row in rows)
        lines.append(f"Time over that with fastmath=True, geometric mean: {cost:.3f} (target 1.1 at most).")
    return "\n".join(lines)


if __name__ == "__main__":
    if os.environ.keys() & _HOLDING_BACK:  # OpenBLAS has read them by now, so the command starts again.
        os.execve(sys.executable, sys.orig_argv, {key: x for key, x in os.environ.items() if key not in _HOLDING_BACK})
    main()
