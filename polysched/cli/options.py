"""What the command line accepts."""

import argparse
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version

from polysched.cli.doctor import doctor
from polysched.cli.install import install_pycuda
from polysched.cli.run import USUAL_SIZE, run
from polysched.cli.show import FORMATS, VIEWS, emit, show
from polysched.runtime.targets import TARGETS

_NEGATIVE = re.compile(r"-(inf|\.?\d[\d._eE+-]*)")
_EXAMPLES = """\
examples:
  polysched show kernels.py:matmul 'f32[M,K]' 'f32[K,N]' 'f32[M,N]' --step 'tile(i=16, j=16)'
  polysched emit kernels.py:relu 'x=f32[N]' -o relu.cu
  polysched run kernels.py:relu x=data.npy --check -o results.npz"""


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="polysched",
        description="Turn NumPy functions and loop nests into CUDA kernels.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"polysched {version('polysched')}")
    commands = parser.add_subparsers(required=True, title="commands")

    showing = commands.add_parser("show", parents=[_shared()], help="print a schedule's loops, tree or dependences")
    showing.add_argument("--view", action="append", choices=VIEWS, help="what to print (default: loops); may repeat")
    showing.set_defaults(command=show, parser=showing)

    emitting = commands.add_parser("emit", parents=[_shared()], help="write the source, or save the schedule")
    emitting.add_argument("--format", choices=FORMATS, help="default: by the suffix of the output, else the source")
    emitting.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    emitting.set_defaults(command=emit, parser=emitting)

    running = commands.add_parser("run", parents=[_shared()], help="run the kernels, on random data or on files")
    running.add_argument(
        "--size", action="append", default=[], type=_size, metavar="NAME=N", help=f"default: {USUAL_SIZE} each"
    )
    running.add_argument("--seed", type=_seed, default=0, help="of the random data (default: 0)")
    running.add_argument("--check", action="store_true", help="compare with the function, or with the interpreter")
    running.add_argument("--traffic", action="store_true", help="count the accesses, on the simulator")
    running.add_argument("-o", "--output", metavar="FILE.npz", help="save the results and the written arguments")
    running.set_defaults(command=run, parser=running)

    checking = commands.add_parser("doctor", help="check the compiler, NVRTC, the driver, the GPU and PyCUDA")
    checking.set_defaults(command=doctor, parser=checking)

    installing = commands.add_parser("install-pycuda", help="build and install PyCUDA, without a CUDA toolkit")
    installing.set_defaults(command=install_pycuda, parser=installing)

    # argparse takes -1e-3 and -inf for options, unless there is a space in them.
    words = [f"{word} " if _NEGATIVE.fullmatch(word) else word for word in (sys.argv[1:] if argv is None else argv)]
    # It leaves over the values that follow an option.
    options, rest = parser.parse_known_args(words)
    if unknown := [word for word in rest if re.fullmatch(r"-\S*", word) or "values" not in options]:
        options.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if rest:
        options.values += rest
    return options


def _shared() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument(
        "source", help="FILE.py:NAME of a function, program or schedule; or a saved schedule (.pkl), tree or steps"
    )
    parser.add_argument(
        "values", nargs="*", default=[], metavar="[NAME=]VALUE", help="an argument: 'f32[M,N]', FILE.npy or a literal"
    )
    parser.add_argument(
        "--schedule",
        metavar="auto|source|FILE",
        help="where to start; FILE holds saved steps or a tree (default: auto, or source with --step)",
    )
    parser.add_argument("--step", action="append", default=[], metavar="CALL", help="such as 'tile(i=16)'; may repeat")
    parser.add_argument("--target", choices=TARGETS, default="auto", help="default: auto, the GPU if there is one")
    parser.add_argument("--fastmath", action="store_true", help="give up NumPy's bits for speed")
    return parser


def _size(text: str) -> tuple[str, int]:
    name, _, number = text.partition("=")
    try:
        return name, int(number)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a name and an integer, as in N=100, not {text!r}") from None


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected an integer from 0 up, not {text!r}")
    return int(text)
