"""A program as files that run without polysched: its CUDA, a C header and a PyCUDA script."""

import os
from pathlib import Path

from polysched.codegen.executable import Executable
from polysched.codegen.identifiers import identifier
from polysched.errors import ArgumentError
from polysched.runtime.export.header import header
from polysched.runtime.export.launcher import MARK
from polysched.runtime.export.pycuda_script import script

__all__ = ["export"]

# A header of this name would hide one that it includes, or define one of its own helpers again.
_TAKEN = "cuda", "stddef", "stdint", "stdlib", "polysched"


def export(executable: Executable, directory: str | os.PathLike[str]) -> tuple[Path, ...]:
    """Nothing is written unless all three can be made, and no file is replaced but those of an earlier export."""
    if not isinstance(directory, str | os.PathLike):
        raise ArgumentError(f"directory must be a path, not {directory!r}", argument="directory")
    if any(kernel.maps or kernel.dynamic_bytes for kernel in executable.kernels):
        raise ArgumentError('a program with tensor maps cannot be exported; use "mma" in place of "wgmma"')
    stem, folder = identifier(executable.signature.name).rstrip("_"), Path(directory)
    stem += "_kernels" * (stem in _TAKEN)
    texts = {
        folder / f"{stem}.cu": executable.source,
        folder / f"{stem}.h": header(executable, stem),
        folder / f"{stem}_pycuda.py": script(executable, stem),
    }
    source, beside, runner = texts
    for path, witness in (source, beside), (beside, beside), (runner, runner):
        if path.exists() and not (witness.is_file() and MARK.encode() in witness.read_bytes()[:200]):
            raise ArgumentError(
                f"{path} exists, and is not from an export; give another directory", argument="directory"
            )
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
    return tuple(texts)
