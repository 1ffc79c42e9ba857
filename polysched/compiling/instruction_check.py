"""The trial of a matrix instruction on the GPU itself, ahead of its first use there.

The simulator and the generator come from one manual, and could share a misreading of it. The hardware cannot.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polysched.codegen.gpu.generate import generate
from polysched.errors import InternalError
from polysched.frontend.trace import trace
from polysched.lower.gpu.lower import lower
from polysched.lower.lowered import Lowered, works
from polysched.model.device import Device
from polysched.model.dtypes import NAMES
from polysched.model.instructions import INSTRUCTIONS, MatrixInstruction
from polysched.model.statements import Instruction
from polysched.module import Module
from polysched.passes.apply import apply
from polysched.passes.step import Step
from polysched.polyhedra.context import locked

# The tile is ragged on every side, and its terms come back to the first stage.
ROWS, COLUMNS, TERMS = 72, 72, 136
# A sum of so many small terms is exact as a half.
FEW_TERMS = 24


# A program, its arguments but the last, the shape of that, and its steps with the instruction and without.
_Trial = tuple[Callable[..., None], tuple[NDArray[Any], ...], tuple[int, ...], list[Step], list[Step]]


@dataclass(frozen=True)
class InstructionCheck:
    """Calling it multiplies one tile by the instruction and without. Raises if they differ.

    It tries both layouts of the factors, or if it `is_held`, a left factor that an earlier product leaves in registers.
    """

    instruction: MatrixInstruction
    is_held: bool = False

    def __call__(self) -> None:
        program, factors, shape, tensorized, general = self._chained() if self.is_held else self._in_both_layouts()
        found, expected = np.zeros((2, *shape), np.float32)
        for steps, sums in (tensorized, found), (general, expected):
            self._module(program, steps, (*factors, sums))(*factors, sums)
        if len(wrong := np.argwhere(found != expected)):
            at = tuple(wrong[0])
            raise InternalError(
                f"the tensor cores of this GPU do not compute what polysched expects of {self.instruction.kind} on "
                f"{NAMES[self.instruction.dtype]}: in a trial, {len(wrong)} of {found.size} sums differ from the "
                f"general path's, the first being {found[at]} for {expected[at]}. Your program has not run. Please "
                'report this, and meanwhile give tensor_cores="none" to jit or auto.'
            )

    def _in_both_layouts(self) -> _Trial:
        a, b = self._integers(16, (ROWS, TERMS), (TERMS, COLUMNS))
        nests = ("i", "j", "k"), ("m", "n", "p")
        tensorized = [Step("tensorize", *nest, warps=(8, 1), instruction=self.instruction.kind) for nest in nests]
        general = [Step("bind", {rows: "block.x", columns: "thread.x"}) for rows, columns, _ in nests]
        return _products, (a, b, np.asfortranarray(a), np.asfortranarray(b)), (2, ROWS, COLUMNS), tensorized, general

    def _chained(self) -> _Trial:
        factors = self._integers(4, (ROWS, FEW_TERMS), (COLUMNS, FEW_TERMS), (COLUMNS, COLUMNS))
        tensorized = Step("tensorize", "i", ["j", "d"], ["k", "n"], warps=(8, 1), instruction=self.instruction.kind)
        held = Step("stage", "cells", scope="register")
        return _chain, factors, (ROWS, COLUMNS), [tensorized, held], [Step("bind", {"i": "thread.x"})]

    def _integers(self, end: int, *shapes: tuple[int, int]) -> tuple[NDArray[Any], ...]:
        """With small integers, every order of the additions gives the same bits."""
        random = np.random.default_rng(0)
        return tuple(random.integers(1, end, shape).astype(self.instruction.dtype) for shape in shapes)

    @locked
    def _module(self, program: Callable[..., None], steps: list[Step], arguments: tuple[NDArray[Any], ...]) -> Module:
        state = trace(program, arguments, {}).state.on(Device(architecture=self.instruction.architecture))
        for step in steps:
            state = apply(state, step).state
        return Module(generate(lower(state)), "cuda")


def trials(lowered: Lowered) -> tuple[InstructionCheck, ...]:
    """One for each matrix instruction that the program uses, and one more if it may take a factor from registers."""
    bodies = (body for work, _ in works(lowered.host) for body in work.bodies)
    used = {body.helper.partition("<")[0] for body in bodies if isinstance(body, Instruction)}
    checks = [InstructionCheck(instruction) for instruction in INSTRUCTIONS if instruction.helper in used]
    held = (one for one in checks if any(name.endswith(f"_to_{NAMES[one.instruction.dtype]}_pair") for name in used))
    return (*checks, *(InstructionCheck(one.instruction, is_held=True) for one in held))


def _products(a: Any, b: Any, a_by_columns: Any, b_by_columns: Any, sums: Any) -> None:
    for i in range(ROWS):
        for j in range(COLUMNS):
            for k in range(TERMS):
                sums[0, i, j] += np.float32(a[i, k]) * np.float32(b[k, j])
    for m in range(ROWS):
        for n in range(COLUMNS):
            for p in range(TERMS):
                sums[1, m, n] += np.float32(a_by_columns[m, p]) * np.float32(b_by_columns[p, n])


def _chain(a: Any, b: Any, c: Any, sums: Any) -> None:
    cells = np.empty((ROWS, COLUMNS), np.float32)
    for i in range(ROWS):
        for j in range(COLUMNS):
            cells[i, j] = 0
            for k in range(FEW_TERMS):
                cells[i, j] += np.float32(a[i, k]) * np.float32(b[j, k])
        for d in range(COLUMNS):
            for n in range(COLUMNS):
                sums[i, d] += np.float32(c.dtype.type(cells[i, n])) * np.float32(c[n, d])
