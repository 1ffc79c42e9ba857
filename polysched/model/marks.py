"""What a mark node can say. In isl's form of a tree, a mark's name spells out its fields."""

from dataclasses import dataclass

from polysched.model.arrays import Scope


@dataclass(frozen=True)
class Kernel:
    """The subtree is one launch."""


@dataclass(frozen=True)
class EmptyBand:
    """A permutable band with no members, where statements in no loop would have their outer band."""


@dataclass(frozen=True)
class Stage:
    """The subtree works on a copy of the part of `array` that it touches, held in `scope`."""

    array: str
    scope: Scope


@dataclass(frozen=True)
class Pack:
    """The subtree reads the operands that its threads share from panels in shared memory. See the step `pack`."""


@dataclass(frozen=True)
class Pipeline:
    """The loop above loads for its next iteration during this one. So many `blocks` are to fit a multiprocessor."""

    blocks: int


@dataclass(frozen=True)
class Reduce:
    """The subtree only folds terms into `array`, so threads may share them out. See `passes/mapping/reduce.py`."""

    array: str


@dataclass(frozen=True)
class Atomic:
    """The subtree's writes to `array` may come in any order, and at once. See `analysis/scatters/writes.py`."""

    array: str


@dataclass(frozen=True)
class Bins:
    """A block makes the subtree's atomic updates of `array` in `copies` of so many `bins`. See `share_bins`."""

    array: str
    bins: int
    copies: int


@dataclass(frozen=True)
class Tensorize:
    """The subtree is sums of products, which a block computes by `instruction`. See `passes/mapping/tensorize.py`.

    The block's tile of `rows` by `columns` is cut among its warps. Each of `stages` buffers holds `depth` terms.
    If `blocks` is not 0, only so many are launched, and each takes several tiles in turn.
    """

    instruction: str
    rows: int
    columns: int
    row_warps: int
    column_warps: int
    depth: int
    stages: int
    blocks: int = 0


@dataclass(frozen=True)
class Foreign:
    """A mark made elsewhere. It stays in the tree and means nothing to polysched."""

    name: str


Label = Kernel | EmptyBand | Stage | Pack | Pipeline | Reduce | Atomic | Bins | Tensorize | Foreign
