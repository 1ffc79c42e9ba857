"""A program as files that run without polysched: its CUDA, a C header and a PyCUDA script."""

import os
from pathlib import Path

from polysched.codegen.executable import Executable
from polysched.codegen.identifiers import identifier
from polysched.errors import ArgumentError, Unsupported
from polysched.runtime.export.header import header
from polysched.runtime.export.implicit_arrays import array_files
from polysched.runtime.export.launcher import MARK
from polysched.runtime.export.pycuda_script import script

__all__ = ["export"]

# A header of this name would hide one that it includes, or define one of its own helpers again.
_TAKEN = "cuda", "stddef", "stdint", "stdlib", "polysched"


def export(executable: Executable, directory: str | os.PathLike[str]) -> tuple[Path, ...]:
    """Nothing is written unless all of them can be made, and no file is replaced but those of an earlier export."""
    if not isinstance(directory, str | os.PathLike):
        raise ArgumentError(f"directory must be a path, not {directory!r}", argument="directory")
    if executable.signature.changed:
        hint = "Return a new container, or write to its arrays in place."
        raise Unsupported("Exporting a program that changes a container of its caller's", hint=hint)
    stem, folder = identifier(executable.signature.name).rstrip("_"), Path(directory)
    stem += "_kernels" * (stem in _TAKEN)
    source, beside, runner = (folder / f"{stem}{ending}" for ending in (".cu", ".h", "_pycuda.py"))
    files = array_files(executable, stem)
    texts = {
        source: executable.source,
        beside: header(executable, stem, files),
        runner: script(executable, stem, files),
    }
    contents = {path: text.encode() for path, text in texts.items()}
    contents |= {folder / file.name: file.memory for file in files.values()}
    for path in contents:
        marked = path if path == runner else beside  # The source and the arrays have no room for the mark.
        if path.exists() and not (marked.is_file() and MARK.encode() in marked.read_bytes()[:200]):
            message = f"{path} exists, and is not from an export; give another directory"
            raise ArgumentError(message, argument="directory")
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        path.write_bytes(content)
    return tuple(contents)
