"""The matrix instructions, as access relations: which element of which matrix each register of each lane holds."""

from dataclasses import dataclass

from polysched.model.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from polysched.model.index import Index, index

# A warp is 8 groups of 4 members. One instruction adds to a fragment of 16 by 8 sums in each warp.
GROUPS, MEMBERS = 8, 4
ROWS, COLUMNS = 16, 8
# `wgmma` takes a group of warps, and matrices in shared memory whose swizzled lines have `PANEL` halves.
WARPS_IN_A_GROUP, PANEL = 4, 64
# The most columns of one `wgmma`, and the most lines of one tensor copy.
MOST_LINES = 256
# Of a multiprocessor's shared memory, the driver keeps 1024 bytes, and as many may go on the way to a swizzle's start.
UNUSABLE_SHARED_BYTES = 2048
# The registers that a thread of each group of warps has between them all, and the fewest that a producer keeps.
_GROUP_REGISTERS, _PRODUCER_REGISTERS = 512, 40

_GROUP, _MEMBER, _REGISTER = map(index, ("group", "member", "register"))


@dataclass(frozen=True)
class Fragment:
    """`[group, member, register] -> [first, second]`, the element in the low bits of each of so many `registers`."""

    registers: int
    first: Index
    second: Index

    def at(self, group: Index | int, member: Index | int, register: Index | int) -> tuple[Index, Index]:
        values = {"group": group, "member": member, "register": register}
        return self.first.substitute(values), self.second.substitute(values)


@dataclass(frozen=True)
class MatrixInstruction:
    """`sums[row, column] += left[row, k] * right[column, k]` for `depth` values of `k`, with sums in float32.

    `kind` is what `tensorize` calls it, and `helper` what the generated code does. The `fragments` are those of the
    left and the right factor, if it takes them in registers.
    """

    kind: str
    helper: str
    dtype: DType
    depth: int
    fragments: tuple[Fragment, ...] = ()
    architecture: int = 80

    def runs_on(self, architecture: int) -> bool:
        """Later architectures have dropped `wgmma` again."""
        return architecture == self.architecture if self.kind == "wgmma" else architecture >= self.architecture


def group_registers(groups: int) -> tuple[int, int]:
    """Beside so many groups of warps that run `wgmma`: the registers of a producer's thread, and of each of theirs.

    All start with as many, in multiples of 8. With several groups, the producer's gives most of its own away.
    """
    if groups == 1:
        return 255, 255
    pool = _GROUP_REGISTERS // (groups + 1) // 8 * 8 * (groups + 1)
    return _PRODUCER_REGISTERS, (pool - _PRODUCER_REGISTERS) // groups // 8 * 8


SUMS = Fragment(4, _GROUP + _REGISTER // 2 * 8, _MEMBER * 2 + _REGISTER % 2)

_HALF_FRAGMENTS = (
    Fragment(4, _GROUP + _REGISTER % 2 * 8, _MEMBER * 2 + _REGISTER // 2 * 8),
    Fragment(2, _GROUP, _MEMBER * 2 + _REGISTER * 8),
)
_TF32_FRAGMENTS = (
    Fragment(4, _GROUP + _REGISTER % 2 * 8, _MEMBER + _REGISTER // 2 * 4),
    Fragment(2, _GROUP, _MEMBER + _REGISTER * 4),
)
INSTRUCTIONS = (
    MatrixInstruction("mma", "mma_f16", FLOAT16, 16, _HALF_FRAGMENTS),
    MatrixInstruction("mma", "mma_bf16", BFLOAT16, 16, _HALF_FRAGMENTS),
    MatrixInstruction("tf32", "mma_tf32", FLOAT32, 8, _TF32_FRAGMENTS),
    MatrixInstruction("wgmma", "wgmma_f16", FLOAT16, 16, architecture=90),
    MatrixInstruction("wgmma", "wgmma_bf16", BFLOAT16, 16, architecture=90),
)
KINDS = tuple(dict.fromkeys(instruction.kind for instruction in INSTRUCTIONS))
