"""One nest over rows: its versions, its chunks, its threads, and what it keeps in registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import gcd

from polysched.auto.gpu.reductions.geometry import TURNS, chunk, geometry, turns, variations
from polysched.auto.gpu.reductions.one_pass import chain_tiling, folds_in, fuse_folds, take_equal_folds_once
from polysched.auto.gpu.reductions.row_nests import span_of
from polysched.auto.gpu.reductions.row_operands import RowOperands, row_operands
from polysched.auto.nests import arrays_under
from polysched.auto.plan import Plan
from polysched.cost.gpu_time import filling_blocks
from polysched.cost.integers import ceiling_power
from polysched.cost.shapes.row_tiles import Geometry, RowWork, gains_from_vectors
from polysched.cost.workload import LARGE
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.state import State
from polysched.model.tree import VIRTUAL, Loop, leaves, parts_of, statement_names
from polysched.passes.declaration import Made
from polysched.passes.loops.assume import extent_in_sizes
from polysched.passes.rewrites.shared.producers import is_compared
from polysched.polyhedra.names import fresh

# With no example to go by, rows up to each of these lengths get a kernel that holds them, and longer ones stream.
VERSIONS = (1024, 8192)
# A kernel that streams through its rows serves any of at least this length, which saves compiling it again.
LONG_ROW = 256
# A team goes through this many rows, if what they have in common can then stay in registers.
# Each row waits for its own loads, so more of them lose more than the cache's traffic costs.
SHARING_ROWS = 2


@dataclass(frozen=True)
class RowKernel:
    """Threads share out the loop `row`, and blocks `chunks` too. Each team takes the rows of `serial` in turn.

    A chain of folds takes one pass in the loop over its `tiles`.
    """

    plan: Plan
    row: str
    fast: str
    chunks: str | None = None
    serial: str | None = None
    shape: Geometry | None = None
    align: str | None = None
    tiles: str | None = None

    @property
    def state(self) -> State:
        return self.plan.state

    @property
    def statements(self) -> list[str]:
        return statement_names(self.state.loop(self.row))

    @property
    def operands(self) -> RowOperands:
        return row_operands(self.state, self.state.loop(self.row), self.state.loop(self.serial or self.row))

    def prepared(self, needs_one_pass: bool = False) -> list[RowKernel]:
        """Take the steps that rewrite statements. Returns the kernels that are then ready to map."""
        operands = self.operands
        if operands.length.is_constant or self.plan.knows(extent_in_sizes(self.state, operands.columns[0].name)):
            self._specialise()
        elif not needs_one_pass and operands.words and operands.has_rows and self.fast == "columns":
            kernels, rest = [], self
            for most in VERSIONS:
                why = f"Rows of up to {most} elements get a kernel that holds them on chip."
                made = self.plan.take("branch", rest.row, by=rest.operands.columns[0].name, most=most, why=why)
                kernels += rest._cut()
                rest = replace(self, row=made["long"][0])
            return kernels + rest._cut()
        return self._in_one_pass(is_apart=True) if needs_one_pass else self._cut()

    def map(self) -> None:
        shape, operands = self.shape, self.operands
        assert shape is not None
        for axis, name in () if self.tiles else ((1, "team"), (0, "rows")):
            others = (x for x in variations(shape, axis) if not self.serial or x.virtual[0] == 1)
            shape = self.plan.choose(f"{self.statements[-1]}.{name}", shape, *others)
        held, common = self._held(shape)
        why = (
            f"A block takes {shape.block[0]} of the rows, with a team of {shape.thread[1]} for each. "
            f"Neighbouring threads run along the {self.fast}, as memory does."
        )
        align = self.align if self.align in self.state.arrays else None  # It may have been inlined since.
        factors = {"block": shape.block, "thread": shape.thread, "step": shape.step, "align": align}
        rows = [self.row] if self.chunks is None else [self.chunks, self.row]
        made = self.plan.take("map_rows", *rows, **factors, fast=None if self.fast == "columns" else self.fast, why=why)

        *_, team = *made["block"], *made["rows"]
        if operands.sliding or self.tiles:
            self._stage_passes(operands, made["columns"], self.serial or team)
            held = [name for name in held if name not in operands.sliding]
        across = [name for name in operands.results if name in operands.across]
        self.plan.stage([*common, *across], "register", team, "These serve every row of a team, so they move once.")
        own = [*held, *operands.uniform, *(name for name in operands.results if name not in across)]
        why = "Each thread keeps its part of the row, and its results, in registers."
        self.plan.stage(own, "register", self.serial or team, why)

    def _stage_passes(self, operands: RowOperands, columns: Sequence[str], row: str) -> None:
        """Stage what a tile of a chain reads, and neighbours for each pass over the `columns` or for the `row`."""
        for run in [name for name in columns if self.state.loop(name).unroll]:
            self.plan.take("bind", {run: VIRTUAL}, why="The loads of a thread's columns can then all go first.")
        passes = [name for name in columns if self.state.loop(name).is_serial]
        wanted = dict.fromkeys(passes if passes or self.tiles else [row], operands.sliding)
        wanted |= {self.tiles: operands.large} if self.tiles else {}
        why = "Each element is loaded once, for all the folds and all the neighbours that read it."
        for loop, arrays in wanted.items():
            used = arrays_under(self.state, self.state.loop(loop))
            self.plan.stage([name for name in arrays if name in used], "register", loop, why)

    def _specialise(self) -> None:
        """Make what the example's sizes allow a condition of this schedule."""
        operands, plan = self.operands, self.plan
        width, why = VECTOR_BYTES // operands.itemsize, "This serves rows like the example's best."
        count = span_of(self.state, operands.row).extent
        varies = not count.is_constant and plan.knows(count)
        if self.fast == "rows" and varies and (multiple := gcd(plan.estimate(count), width)) > 1:
            plan.take("assume", self.row, multiple=multiple, why=why)
        outermost = self.state.places_under(self.state.loop(self.row))[0].loops[0]
        if operands.length.is_constant or outermost.name != self.row:
            return
        length, along_rows = plan.estimate(operands.length), self.fast == "columns" and operands.has_rows
        multiple = gcd(length, width) if along_rows else 1
        most = max(ceiling_power(length), self.state.device.warp_size)
        fits = self._geometry(most, multiple if along_rows else None).passes == 1
        least = None
        if most > self.state.device.warp_size and (fits or length > LONG_ROW):
            least = most // 2 + 1 if fits else LONG_ROW
        if fits or least or multiple > 1:
            options = {"least": least, "most": most if fits else None, "multiple": multiple if multiple > 1 else None}
            plan.take("assume", operands.columns[0].name, **options, why=why)

    def _cut(self) -> list[RowKernel]:
        """Cut the rows or the columns into chunks, where blocks would otherwise wait for one another or be too few."""
        plan, shape, operands = self.plan, self._geometry(), self.operands
        if operands.words and not shape.holds and (kernels := self._stream()):
            return kernels
        if shape.holds and not operands.scans and not operands.across:
            take_equal_folds_once(plan, operands)
        operands = self.operands
        each = shape.work.rows // (shape.block[0] * filling_blocks(self.state.device))
        if operands.across:
            known = plan.knows(span_of(self.state, operands.row).extent)
            why = "Each team accumulates over its own rows, and another kernel folds the teams' results."
            shape = replace(shape, virtual=(1, shape.virtual[1]))
            size = self._length("turns", turns(shape) if known else 2 * max(TURNS))
            (teams,) = self._split(self.row, size, why)["chunk"]
            return [replace(self, row=teams, serial=self.row, shape=shape)]
        # Partial results of unknown number are few, and those of theirs would be of unknown number again.
        last = not plan.knows(operands.length) and not plan.partials.isdisjoint(operands.phases)
        if len(operands.columns) == 1 and not last and (columns := chunk(shape)):
            with plan.trying(f"One block goes through each row of {self.statements[-1]}"):
                size = self._length("chunk", columns, shape.block[1])
                return self._in_chunks(replace(shape, work=replace(shape.work, columns=size)))
        roomy = shape.holds and shape.room >= operands.words + operands.words_of(operands.common)
        if operands.common and roomy and self.fast == "columns" and shape.virtual[0] == 1 and each > 1:
            size = self._length("turns", min(each, SHARING_ROWS))
            names = [fresh(f"{self.row}.{part}", self.state.loops) for part in ("group", "turn")]
            why = f"A team takes {size} rows, which have {', '.join(operands.common)} in common."
            plan.take("split", self.row, size, names=names, why=why)
            return [replace(self, row=names[0], serial=names[1], shape=shape)]
        return [self._aligned(shape)]

    def _in_one_pass(self, is_apart: bool = False) -> list[RowKernel]:
        """Fuse the folds of rows that are too long to hold. If the phases come `apart`, blocks take chunks."""
        old = set(self.state.arrays)
        tiling = chain_tiling(self.plan, self.operands, self._geometry(), is_apart)
        shape, columns = tiling.shape, chunk(tiling.shape)
        tiles = columns and self._length("chunk", columns, shape.block[1]) // shape.block[1]
        why = "The rows are too long to hold, so the folds share one pass, and repair their sums as they go."
        made = fuse_folds(self.plan, tiling.folds, tiling.size, tiles, why)
        kernel = replace(self, shape=shape, align=tiling.align, tiles=made["tile"][0])
        if tiles:
            self._note_partials(self.state.arrays.keys() - old)
            return kernel._with_chunks_apart(made["chunk"])
        if shape.work.phases > 1:
            self.plan.note(f"Rows of {self.statements[-1]} that do not fit on chip are read again after their folds.")
        return [kernel]

    def _stream(self) -> list[RowKernel] | None:
        """Prepare rows that do not fit on chip. Returns the kernels if their folds can share a pass."""
        plan, operands = self.plan, self.operands
        why = "A row does not fit on chip, and this is better computed than stored."
        for name in operands.locals:
            if len(operands.phases.get(name, ())) > 1 and not is_compared(self.state, name):
                plan.attempt(f"{name} is stored between the phases of a row", "inline", name, why=why)
        otherwise = f"Rows of {self.statements[-1]} that do not fit on chip are read once for each phase"
        is_chain = sum(bool(folds_in(self.state, loop)) for loop in self.operands.columns) > 1
        if is_chain and not operands.scans and not operands.across and plan.partials.isdisjoint(operands.phases):
            with plan.trying(otherwise):
                return self._in_one_pass()
        else:
            plan.note(f"{otherwise}.")
        return None

    def _length(self, name: str, length: int, unit: int = 2) -> int:
        """`length`, or tuning's choice of twice or half as much, in whole units."""
        half = length // (2 * unit) * unit
        return self.plan.choose(f"{self.statements[-1]}.{name}", length, 2 * length, half or length)

    def _aligned(self, shape: Geometry) -> RowKernel:
        """Ragged rows get whole vectors too, if the few columns that are then skipped cost no larger block."""
        work, width = shape.work, VECTOR_BYTES // self.operands.itemsize
        if self.fast == "columns" and work.width < width and gains_from_vectors(work, width, self.state.device):
            wide = geometry(replace(work, columns=work.columns + width - 1, width=width), self.state.device)
            # A scan in single words shuffles for each, which costs more than a larger block does.
            is_no_worse = (wide.thread == shape.thread or work.scans) and wide.holds >= shape.holds
            if is_no_worse and (array := self.operands.aligner()):
                return replace(self, shape=wide, align=array)
        return replace(self, shape=shape)

    def _in_chunks(self, shape: Geometry) -> list[RowKernel]:
        """A kernel for each loop over chunks. What is left of the nest has yet to be fused and mapped."""
        why = "The rows are too few or too long for a block each, so chunks of them go to blocks of their own."
        made = self._split(self.operands.columns[0].name, shape.work.columns, why)
        return replace(self, shape=shape)._with_chunks_apart([*made["chunk"], *made["fold"]])

    def _with_chunks_apart(self, new: Sequence[str]) -> list[RowKernel]:
        parts = parts_of(self.state.loop(self.row).child)
        chunks = [x for x in parts if isinstance(x, Loop) and x.name in new and len(x.contents.loops) > 1]
        starts = [leaves(part)[0].statement for last, part in pairwise(parts) if part.contents.loops or last in chunks]
        why = "Blocks cannot wait for one another, so what needs every chunk is another kernel."
        self.plan.take("distribute", self.row, before=starts, why=why)
        return [replace(self, row=self._above(loop.name), chunks=loop.name) for loop in chunks]

    def _split(self, loop: str, size: int, why: str) -> Made:
        old = set(self.state.arrays)
        made = self.plan.take("split_reduction", loop, size, why=why)
        self._note_partials(self.state.arrays.keys() - old)
        return made

    def _note_partials(self, arrays: set[str]) -> None:
        self.plan.partials |= arrays
        for name in arrays:
            self.plan.boundaries[name] = "it holds the partial results of blocks, which cannot wait for one another"

    def _above(self, name: str) -> str:
        loop = self.state.loop(name)
        return self.state.places_under(loop)[0].loops_above(loop)[-1].name

    def _geometry(self, bound: int | None = None, width: int | None = None) -> Geometry:
        """With no `bound` on the length of a row, and none in its domain, it is never held."""
        operands, plan = self.operands, self.plan
        rows = plan.estimate(span_of(self.state, operands.row).extent)
        unknown = 2 * max(VERSIONS) if operands.has_rows and self.fast == "columns" else LARGE
        bounded = bound is not None or operands.length.is_constant
        columns = bound or plan.estimate(operands.length, unknown)
        width, run = width or operands.width(self.fast), operands.run() if self.fast == "rows" else None
        work = RowWork(rows, columns, self.fast, width, operands.itemsize, operands.words, operands.scans, bounded, run)
        work = replace(work, instructions=operands.instructions, streams=operands.streams, phases=len(operands.columns))
        return geometry(replace(work, slides=bool(operands.sliding)), self.state.device)

    def _held(self, shape: Geometry) -> tuple[list[str], list[str]]:
        """What to stage for each row, and what for all the rows of a team: the most useful first, while room lasts."""
        operands, written = self.operands, self.state.written
        if not shape.holds:
            return [], []
        outside = {name: used for name, used in operands.phases.items() if name not in operands.locals}
        chosen = [*(name for name, used in outside.items() if len(used) > 1), *operands.across]
        # Under guards, loads are all in flight before the first use only if they are a piece of work of their own.
        guarded = shape.work.columns < shape.block[1] or bool(self.state.sizes.names)
        early = [name for name, used in outside.items() if guarded and used == [0] and name not in written]
        room = shape.room - operands.words
        for name in [*(operands.common if self.serial else ()), *early]:
            if name not in chosen and room >= operands.words_of([name]):
                chosen.append(name)
                room -= operands.words_of([name])
        return [name for name in chosen if name in outside], [name for name in chosen if name in operands.common]
