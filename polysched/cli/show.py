"""`show` and `emit`: a schedule for people to read, and for other programs."""

import pickle
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import islpy as isl

from polysched.cli.files import PICKLES, load_source, write_output
from polysched.cli.inputs import Inputs, read_inputs
from polysched.errors import ArgumentError
from polysched.polyhedra.context import budget
from polysched.polyhedra.parsing import read_tree
from polysched.saved.steps import Steps
from polysched.schedule import Schedule

VIEWS: dict[str, Callable[[Inputs], str]] = {
    "loops": lambda inputs: repr(inputs.schedule),
    "tree": lambda inputs: repr(inputs.schedule.outline()),
    "statements": lambda inputs: repr(inputs.program.statements()),
    "dependences": lambda inputs: repr(inputs.schedule.dependences()),
    "steps": lambda inputs: repr(inputs.schedule.explain()),
    "diff": lambda inputs: repr(inputs.program.schedule(device=inputs.schedule.device).diff(inputs.schedule)),
    "plot": lambda inputs: repr(inputs.schedule.plot()),
    "kernels": lambda inputs: repr(inputs.schedule.compile(target="cpu" if inputs.for_host else "cuda")),
}

FORMATS: dict[str, Callable[[Schedule], bytes]] = {
    "cuda": lambda schedule: schedule.compile(target="cuda").source.encode(),
    "host": lambda schedule: schedule.compile(target="cpu").source.encode(),
    "tree": lambda schedule: schedule.text.encode(),
    "steps": lambda schedule: f"{schedule.steps.to_json()}\n".encode(),
    "pickle": pickle.dumps,
}

_SUFFIXES = {".cu": "cuda", ".yaml": "tree", ".yml": "tree", ".json": "steps", **dict.fromkeys(PICKLES, "pickle")}


def show(options: Namespace) -> int:
    source = load_source(options.source)
    if isinstance(source, Steps | str) and not (options.view or options.values or options.step or options.schedule):
        print("\n".join(map(str, source)) if isinstance(source, Steps) else _bare_loops(source, options.source))
        return 0
    inputs = read_inputs(source, options)
    texts = {view: VIEWS[view](inputs) for view in options.view or ["loops"]}
    print("\n\n".join(f"== {view} ==\n{text}" if len(texts) > 1 else text for view, text in texts.items()))
    if "steps" not in texts:
        print_notes(inputs.schedule)
    return 0


def emit(options: Namespace) -> int:
    usual = "host" if options.target == "cpu" else "cuda"
    kind = options.format or _SUFFIXES.get(Path(options.output or "").suffix, usual)
    if kind == "pickle" and not (options.output or "").endswith(PICKLES):
        options.parser.error("a pickle needs -o FILE.pkl")
    schedule = read_inputs(load_source(options.source), options).schedule
    data = FORMATS[kind](schedule)
    if options.output is None:
        sys.stdout.buffer.write(data)
    else:
        write_output(options.output, data, [options.source, *options.values])
    print_notes(schedule)
    return 0


def print_notes(schedule: Schedule) -> None:
    sys.stdout.flush()
    for note in schedule.notes:
        print(f"note: {note}", file=sys.stderr)


def _bare_loops(text: str, file: str) -> str:
    """A tree without its program has loops, but no bodies and no dependences. isl prints those."""
    with budget(f"the loops of {file}"):
        tree = read_tree(text, file)
        try:
            build = isl.AstBuild.from_context(isl.Set.universe(tree.get_domain().get_space()))
            return build.node_from_schedule(tree).to_C_str().rstrip()
        except isl.Error as error:
            raise ArgumentError(f"isl makes no loops of {file}: {error}") from None
