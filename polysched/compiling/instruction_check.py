"""The trial of a matrix instruction on the GPU itself, ahead of its first use there.

The simulator and the generator come from one manual, and could share a misreading of it. The hardware cannot.
"""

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


@dataclass(frozen=True)
class InstructionCheck:
    """Calling it multiplies one tile in both layouts, by the instruction and without. Raises if they differ."""

    instruction: MatrixInstruction

    def __call__(self) -> None:
        # With small integers, every order of the additions gives the same bits.
        random = np.random.default_rng(0)
        a, b = (
            random.integers(1, 16, shape).astype(self.instruction.dtype) for shape in ((ROWS, TERMS), (TERMS, COLUMNS))
        )
        factors = a, b, np.asfortranarray(a), np.asfortranarray(b)
        found, expected = np.zeros((2, 2, ROWS, COLUMNS), np.float32)
        nests = ("i", "j", "k"), ("m", "n", "p")
        tensorized = [Step("tensorize", *nest, warps=(8, 1), instruction=self.instruction.kind) for nest in nests]
        general = [Step("bind", {rows: "block.x", columns: "thread.x"}) for rows, columns, _ in nests]
        for steps, sums in (tensorized, found), (general, expected):
            self._module(steps, (*factors, sums))(*factors, sums)
        if len(wrong := np.argwhere(found != expected)):
            at = tuple(wrong[0])
            raise InternalError(
                f"the tensor cores of this GPU do not compute what polysched expects of {self.instruction.kind} on "
                f"{NAMES[self.instruction.dtype]}: in a trial, {len(wrong)} of {found.size} sums differ from the "
                f"general path's, the first being {found[at]} for {expected[at]}. Your program has not run. Please "
                'report this, and meanwhile give tensor_cores="none" to jit or auto.'
            )

    @locked
    def _module(self, steps: list[Step], arguments: tuple[NDArray[Any], ...]) -> Module:
        state = trace(_products, arguments, {}).state.on(Device(architecture=self.instruction.architecture))
        for step in steps:
            state = apply(state, step).state
        return Module(generate(lower(state)), "cuda")


def trials(lowered: Lowered) -> tuple[InstructionCheck, ...]:
    """One for each matrix instruction that the program uses."""
    bodies = (body for work, _ in works(lowered.host) for body in work.bodies)
    used = {body.helper.partition("<")[0] for body in bodies if isinstance(body, Instruction)}
    return tuple(InstructionCheck(instruction) for instruction in INSTRUCTIONS if instruction.helper in used)


def _products(a: Any, b: Any, a_by_columns: Any, b_by_columns: Any, sums: Any) -> None:
    for i in range(ROWS):
        for j in range(COLUMNS):
            for k in range(TERMS):
                sums[0, i, j] += np.float32(a[i, k]) * np.float32(b[k, j])
    for m in range(ROWS):
        for n in range(COLUMNS):
            for p in range(TERMS):
                sums[1, m, n] += np.float32(a_by_columns[m, p]) * np.float32(b_by_columns[p, n])
