"""An operand's ring of tiles in shared memory, and the work that fills one."""

from dataclasses import replace
from math import gcd, prod

import islpy as isl

from polysched.analysis.alignment import is_aligned, vector_start
from polysched.analysis.spans import keeping, without
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.tensor.pieces import Piece, pieces_of
from polysched.lower.gpu.tensor.product import K, MatrixOperand, TileProduct
from polysched.lower.lowered import Work, box, numbered
from polysched.model.affine import from_set, to_sizes
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.dtypes import BOOL
from polysched.model.expressions import Element, IndexValue, constant, loads_of, substitute
from polysched.model.index import FALSE, TRUE, Index, all_of, equal, factors, index, less
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign, Instruction

# Shared memory serves this many bytes at once, if no two of them lie a multiple of it apart.
LINE_BYTES = 128


class OperandTiles:
    """Each tile lies as the operand does in memory: in lines along `K`, or if `transposed`, along its side.

    Lines are not padded. Their chunks of 16 bytes are rotated, so that the lines which a warp reads together meet
    different banks.
    """

    def __init__(self, product: TileProduct, operand: MatrixOperand, allocator: Allocator, stages: int) -> None:
        self.product, self.operand, self.allocator, self.stages = product, operand, allocator, stages
        self.dtype, depth = product.instruction.dtype, product.label.depth
        self.chunk = VECTOR_BYTES // self.dtype.itemsize
        elements = loads_of(operand.value)
        runs = (along for one in elements for along in (K, operand.side) if self._chunk_start(one, along) is not None)
        self.transposed = next(runs, K) != K
        self.along = operand.side if self.transposed else K
        self.lines, self.length = (depth, operand.extent) if self.transposed else (operand.extent, depth)
        self.name = elements[0].array if elements else "factor"
        self.buffer = allocator.managed(self.name, "tiles", self.dtype, [stages, depth * operand.extent])
        self.pieces = pieces_of(operand.value)
        self.direct = to_sizes(TRUE if self.pieces else FALSE)
        for piece in self.pieces:
            self.direct = self.direct.intersect(self._sizes_for_direct_copies(piece)).coalesce()

    def element(self, stage: Index, side: Index, k: Index) -> Element:
        line, position = (k, side) if self.transposed else (side, k)
        # Single words are read from four lines, two chunks of each. Otherwise a chunk of each of eight lines is.
        unit = self.chunk * (2 if self.transposed and self.dtype.itemsize == 4 else 1)
        units = LINE_BYTES // (unit * self.dtype.itemsize)
        cycle = gcd(self.length // unit, units)
        rotated = (position // unit + line // (units // cycle)) % cycle
        offset = (position // (unit * cycle) * cycle + rotated) * unit + position % unit
        return Element(self.dtype, self.buffer.name, (stage, line * self.length + offset))

    def filling(self, k_tile: Index, stage: Index, where: isl.Set) -> tuple[list[Work], list[Work]]:
        """The work that issues the copy of a tile, and the work that completes it. Other work may go in between.

        Each thread moves chunks: by `cp.async` if they lie ready in memory, and else through its registers.
        """
        product, mapping = self.product, self.product.mapping
        threads = [(variable, extent.constant) for variable, extent in mapping.thread_dims]
        chunks = self.lines * self.length // self.chunk
        rounds = mapping.lane("round", -(-chunks // prod(n for _, n in threads)))
        number, _ = numbered([(rounds.variable, rounds.extent), *threads])
        where = where.intersect(box([*threads, (rounds.variable, rounds.extent)]))
        where = where.intersect(to_sizes(less(number, chunks)))
        line, first = number // (self.length // self.chunk), number % (self.length // self.chunk) * self.chunk
        side, k = (first, line) if self.transposed else (line, first)
        start, outer = product.k_tile_start(k_tile)
        at = {self.operand.side: side, K: start + k, **outer}
        target, value = self.element(stage, side, k), self.operand.value
        valid = from_set(self.operand.valid, known=product.whole(self.operand))

        issue, complete = [], []
        for region, element in self.pieces:
            direct = where.intersect(self.direct).intersect(to_sizes(region.substitute(at)))
            if direct.is_empty():
                continue
            source = substitute(replace(element, guard=TRUE), at)
            holds = all_of(valid, element.guard).substitute(at)
            there = constant(True, BOOL) if holds == TRUE else IndexValue(BOOL, holds)
            copy = Instruction(f"copy_async<{VECTOR_BYTES}>", (target,), (source,), (there,), False)
            issue.append(Work((copy,), direct, (rounds,)))
        if not (where := where.subtract(self.direct).coalesce()).is_empty():
            lane = mapping.lane("lane", self.chunk)
            where = where.intersect(box([(lane.variable, lane.extent)]))
            at[self.along] += index(lane.variable)
            held = self.allocator.by_lanes(self.name, "ahead", self.dtype, [rounds, lane])
            load = Assign(replace(held, guard=valid.substitute(at)), substitute(value, at))
            issue += [Work((body,), where, (rounds, lane)) for body in (Assign(held, constant(0, self.dtype)), load)]
            position = target.subscripts[1]
            assert isinstance(position, Index)
            store = Assign(replace(target, subscripts=(stage, position + index(lane.variable))), held)
            complete.append(Work((store,), where, (rounds, replace(lane, vector=True))))
        return issue, complete

    def _chunk_start(self, element: Element, along: str) -> Index | None:
        """The address of the first element of any chunk, if each is contiguous. A window's rows may be too."""
        state = self.product.state
        address = state.arrays[element.array].address(element.static_subscripts)
        return vector_start(address, along, self.chunk, state.sizes.ranges)

    def _sizes_for_direct_copies(self, piece: Piece) -> isl.Set:
        """The sizes at which each chunk of a piece is 16 aligned bytes of its array, or all zeros."""
        element, sizes = piece.element, self.product.state.sizes
        array = self.product.state.arrays[element.array]
        if (start := self._chunk_start(element, self.along)) is None:
            return to_sizes(FALSE)
        multiples: list[str] = []
        for atom, factor in sorted(start.terms, key=lambda term: len(factors(term[0]))):
            known = sizes.ranges.meeting(Ranges({}, dict.fromkeys(multiples, self.chunk)))
            if known.divisor(index(atom) * factor) % self.chunk:
                multiples += [part for part in factors(atom) if isinstance(part, str) and part in sizes.names][-1:]
        known = sizes.ranges.meeting(Ranges({}, dict.fromkeys(multiples, self.chunk)))
        if not is_aligned(array, start, known, self.chunk):
            return to_sizes(FALSE)
        aligned = to_sizes(all_of(*(equal(index(size) % self.chunk, 0) for size in multiples)))

        guard, region = (self._within_chunks(condition) for condition in (element.guard, piece.region))
        if not guard.is_affine:
            return to_sizes(FALSE)
        for holds in (self.operand.valid.intersect(to_sizes(guard)), to_sizes(region)):
            aligned = aligned.subtract(self._sizes_that_cut_a_chunk(holds, aligned))
        return aligned

    def _within_chunks(self, condition: Index) -> Index:
        """`condition`, or `TRUE` if it is plainly the same all along each chunk. That spares isl a window's edges."""
        in_lanes = condition.substitute({self.along: index("@chunk") * self.chunk + index("@lane")})
        ranges = self.product.state.sizes.ranges.between("@lane", 0, self.chunk - 1)
        return condition if "@lane" in ranges.simplify(in_lanes).variables else TRUE

    def _sizes_that_cut_a_chunk(self, holds: isl.Set, among: isl.Set) -> isl.Set:
        """The sizes at which some chunk lies partly inside `holds`, and partly outside."""
        in_chunk = to_sizes(equal(index(self.along) // self.chunk, index("@chunk")))
        inside, outside = (without(part.intersect(in_chunk), [self.along]) for part in (holds, holds.complement()))
        return keeping(inside.intersect(outside).intersect(among), self.product.state.sizes.names)
