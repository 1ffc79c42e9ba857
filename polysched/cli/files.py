"""Reading the files that a command names, and writing its output."""

import json
import pickle
import sys
import traceback
from contextlib import redirect_stdout
from functools import reduce
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polysched.errors import ArgumentError, Error
from polysched.jitted.function import Jitted
from polysched.program import Program
from polysched.saved.steps import Steps
from polysched.schedule import Schedule

PICKLES = (".pkl", ".pickle")


def load_source(source: str) -> object:
    """A callable, a `Program` or a `Schedule`; or saved `Steps`, or the text of a tree."""
    file, _, name = (source, "", "") if source.endswith(".py") else source.rpartition(":")
    if file.endswith(".py"):
        return _named(Path(file), name)
    if file and not Path(source).exists():
        raise ArgumentError(f"{source} is neither a file nor like FILE.py:NAME")
    return _unpickled(Path(source)) if source.endswith(PICKLES) else load_order(Path(source))


def load_order(path: Path) -> Steps | str:
    """Saved steps, or text for isl to read."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise ArgumentError(f"{path} is not text. The name of a pickled schedule ends in .pkl") from None
    if not text.strip():
        raise ArgumentError(f"{path} is empty")
    return Steps.from_json(text) if path.suffix == ".json" or '"polysched steps"' in text else text


def load_array(path: Path) -> NDArray[Any]:
    with path.open("rb") as file:
        try:
            array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise ArgumentError(f"{path} is not an array that np.save wrote: {error}") from None
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def write_output(output: str, data: bytes, inputs: list[str]) -> None:
    """`inputs` are the command's words. The Python and the arrays that they name are not overwritten."""
    path = Path(output)
    named = (Path(part) for word in inputs for part in (word, word.rpartition(":")[0], word.partition("=")[2]))
    if path.exists() and any(one.suffix in (".py", ".npy") and one.exists() and one.samefile(path) for one in named):
        raise ArgumentError(f"{path} is an input of this command; give another name for the output")
    path.write_bytes(data)


def _named(path: Path, name: str) -> object:
    module = _executed(path)
    try:
        found: object = reduce(getattr, name.split("."), module)
    except AttributeError:
        found = None
    if callable(found) or isinstance(found, Program | Schedule):
        return found
    names = [
        key
        for key, value in vars(module).items()
        if isinstance(value, Program | Schedule | Jitted)
        or (isinstance(value, FunctionType) and value.__module__ == module.__name__)
    ]
    problem = f"{path} has no function, program or schedule {name!r}" if name else f"give a name, as in {path}:NAME"
    raise ArgumentError(f"{problem}; it has {', '.join(names) or 'none'}")


def _executed(path: Path) -> ModuleType:
    """The file as a module that is not `__main__`, and that imports its neighbours as a script does."""
    source = path.read_bytes()
    module = sys.modules["__polysched_source__"] = ModuleType("__polysched_source__")
    module.__file__ = str(path)
    sys.path.insert(0, str(path.resolve().parent))
    try:
        with redirect_stdout(sys.stderr):  # What it prints is no part of the command's output.
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals is vars(module)]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        raise ArgumentError(f"{path}{f':{line}' if line else ''} raised {type(error).__name__}: {error}") from error
    return module


def _unpickled(path: Path) -> Program | Schedule:
    data = path.read_bytes()
    try:
        found = pickle.loads(data)
    except Error:
        raise
    except Exception as error:  # Damaged bytes can raise anything.
        raise ArgumentError(f"{path} is not a pickle that this release reads: {error}") from None
    if not isinstance(found, Program | Schedule):
        raise ArgumentError(f"{path} holds a value of type {type(found).__name__}, not a program or a schedule")
    return found
