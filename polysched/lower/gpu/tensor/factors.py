"""Read a term as a product of two factors that a matrix instruction can take, and a scale."""

from collections.abc import Set
from dataclasses import dataclass

from polysched.analysis.contractions import as_product
from polysched.analysis.folds import Update, converted
from polysched.errors import IllegalSchedule
from polysched.model.dtypes import BFLOAT16, FLOAT32, NAMES
from polysched.model.expressions import Expression
from polysched.model.instructions import INSTRUCTIONS, MatrixInstruction


@dataclass(frozen=True)
class Factors:
    """The term is the product of `pair`, in the instruction's dtype, and of `scales`, which the whole sum shares.

    If it `is_split`, one of the pair is a float32 instead, which the instruction takes in pieces.
    """

    instruction: MatrixInstruction
    pair: tuple[Expression, Expression]
    scales: tuple[Expression, ...]

    @property
    def is_split(self) -> bool:
        return any(factor.dtype != self.instruction.dtype for factor in self.pair)


def factors(update: Update | None, summed: Set[str], kind: str, may_split: bool = False) -> Factors:
    """`summed` are the variables that count the terms. Raises unless an instruction of this `kind` fits.

    Only bfloat16 has the range for the pieces of a float32.
    """
    if update is None or update.operator.name != "add" or update.operator.dtype != FLOAT32:
        raise IllegalSchedule("needs a statement that adds terms to a sum of float32, float16 or bfloat16")
    if (product := as_product(update.term, summed)) is None:
        raise IllegalSchedule("needs terms that are products of two factors, both of which change from term to term")
    first, second, scales = product
    scales = [converted(scale, FLOAT32) for scale in scales]
    for instruction in (one for one in INSTRUCTIONS if one.kind == kind):
        if may_split and instruction.dtype == BFLOAT16 and {first.dtype, second.dtype} == {FLOAT32, BFLOAT16}:
            return Factors(instruction, (first, second), tuple(scales))
        if instruction.dtype == FLOAT32 or instruction.dtype == first.dtype == second.dtype:
            pair = converted(first, instruction.dtype), converted(second, instruction.dtype)
            return Factors(instruction, pair, tuple(scales))
    raise IllegalSchedule(
        f"needs two factors of f16, or two of bf16, but they are {NAMES[first.dtype]} and {NAMES[second.dtype]}",
        detail='With instruction="tf32", factors are rounded to 10 bits of mantissa.',
    )
