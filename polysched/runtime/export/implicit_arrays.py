"""The arrays that a program takes without its caller passing them, as files beside the exported source."""

from typing import NamedTuple

import numpy as np

from polysched.arguments.buffers import describe
from polysched.codegen.executable import Executable
from polysched.codegen.identifiers import identifier
from polysched.errors import Unsupported
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.signature import ImplicitParameter
from polysched.polyhedra.names import fresh


class ArrayFile(NamedTuple):
    """`memory` is to lie at a multiple of `VECTOR_BYTES`, and has element zero at `offset`."""

    name: str
    memory: bytes
    offset: int


def array_files(executable: Executable, stem: str) -> dict[str, ArrayFile]:
    """By the name of each array that only implicit parameters give, with the elements that it has now."""
    signature, files = executable.signature, dict[str, ArrayFile]()
    parameters = [each for each in signature.parameters if isinstance(each, ImplicitParameter)]
    for parameter, value in zip(parameters, signature.implicit() if signature.implicit else (), strict=True):
        if parameter.array != parameter.name:
            continue
        buffer = describe(value)
        if buffer is None or buffer.on_device or parameter.array in executable.written:
            construct = f"Exporting a program whose array {parameter.name}, from outside, is written or is on a GPU,"
            raise Unsupported(construct, hint="Pass it as an argument.")
        low, high = buffer.bounds
        start = low - low % VECTOR_BYTES
        memory, offset = bytearray(high - start), buffer.address - start
        np.ndarray(buffer.shape, buffer.dtype, memory, offset, buffer.strides)[...] = buffer.view()
        word = fresh(identifier(parameter.name), {file.name.split(".")[1] for file in files.values()}, "_")
        files[parameter.array] = ArrayFile(f"{stem}.{word}.bin", bytes(memory), offset)
    return files
