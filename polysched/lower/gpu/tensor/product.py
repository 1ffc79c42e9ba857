"""Match what lies under a `Tensorize` mark against the access relations of its instruction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

import islpy as isl

from polysched.analysis.accumulation import unmarked
from polysched.analysis.folds import Update, update_of
from polysched.analysis.progressions import Lane
from polysched.analysis.spans import Span, fixed_span, in_variables, keeping, without
from polysched.errors import IllegalSchedule
from polysched.lower.gpu.tensor.factors import Factors, factors
from polysched.lower.gpu.tensor.owners import layout_of, owners
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import box, over
from polysched.model.affine import to_function, to_sizes
from polysched.model.expressions import Element, Expression, loads_of, postorder, variables_of
from polysched.model.index import ONE, TRUE, ZERO, Index, all_of, delinearize, equal, index, less
from polysched.model.instructions import COLUMNS, ROWS, SUMS, MatrixInstruction
from polysched.model.marks import Pipeline, Stage, Tensorize
from polysched.model.ranges import Ranges
from polysched.model.tree import Leaf, Loop, Mark, Place, chain, marks_under, parts_of
from polysched.polyhedra.sets import val

# The coordinates of a tile. No loop or size has such a name.
ROW, COLUMN, K = "@row", "@column", "@k"


@dataclass(frozen=True, eq=False)
class MatrixOperand:
    """A factor, as a function of `side` (`ROW` or `COLUMN`), `K` and the outer terms. It is zero unless `valid`.

    One that `is_held` comes from what the kernel has computed, and goes to the instruction in registers.
    """

    value: Expression
    side: str
    extent: int
    valid: isl.Set
    is_held: bool = False

    def is_same(self, other: "MatrixOperand") -> bool:
        return self.value is other.value and self.side == other.side and self.valid.is_equal(other.valid)


def tile_products(mapping: ThreadMapping, mark: Mark, label: Tensorize) -> list["TileProduct"]:
    """The products under a mark, which go through their terms together. Raises if they do not match the instruction."""
    terms = chain(unmarked(mark.child)[1])
    are_plain = bool(terms) and all(loop.is_serial and not loop.unroll for loop in terms)
    if not are_plain or not all(isinstance(part, Leaf) for part in parts_of(terms[-1].child)):
        raise IllegalSchedule("needs a summation of plain serial loops, with its statements and nothing else in it")
    first, *others = (TileProduct(mapping, mark, label, place, terms) for place in mapping.state.places_under(mark))
    for other in others:
        has_same_slices = (other.k_tiles, other.outer) == (first.k_tiles, first.outer)
        if not has_same_slices or other.instruction != first.instruction or not other.active.is_equal(first.active):
            names = f"{first.place.leaf.statement} and {other.place.leaf.statement}"
            raise IllegalSchedule(f"needs as many terms, of one dtype, in {names}, which share {terms[0].name}")
    return [first, *others]


def distinct_operands(products: Sequence["TileProduct"]) -> list[tuple["TileProduct", MatrixOperand]]:
    """The operands that go through shared memory. One that several products have is there once."""
    found: list[tuple[TileProduct, MatrixOperand]] = []
    for product in products:
        for operand in (product.left, product.right):
            if not operand.is_held and not any(operand.is_same(other) for _, other in found):
                found.append((product, operand))
    return found


class TileProduct:
    """One block's tile of sums, in the coordinates of the instruction. Making one raises if they do not match.

    The block has something to do where it is `active`, and then takes `k_tiles` slices of `depth` terms. `K` counts
    the innermost loop of the summation, and the variables of `outer` count the others. `variables` names the thread's
    or the lane's own for each dimension in `owners.py`.
    """

    def __init__(self, mapping: ThreadMapping, mark: Mark, label: Tensorize, place: Place, terms: list[Loop]) -> None:
        self.mapping, self.state, self.label, self.place = mapping, mapping.state, label, place
        self.mark, self.summed = mark, mapping.serial_variables(terms)
        serial = mapping.serial_variables(place.loops_above(mark))
        uniform = [*self.state.sizes.names, *serial, *mapping.block_variables]
        self.variables = self._checked_variables(mark)
        self.is_in_chain = "column.warp" not in self.variables

        values = {name: value for name, value in mapping.values[place].items() if name in uniform + self.summed}
        coordinates = dict(zip((ROW, COLUMN), map(self.on_instances, self.owned()), strict=True))
        where, iterators = in_variables(place, values | coordinates, self.state)
        where = self.state.sizes.given(where).intersect(box(mapping.block_dims))
        self.active = keeping(where, uniform).coalesce()
        self.spans = [fixed_span(over(where, "K", [variable]).reset_tuple_id(), uniform) for variable in self.summed]
        where, counted = self._from_zero(where, self.spans)
        self._where = where
        slices = ONE if self._has_at_most(label.depth) else (self.spans[-1].extent + label.depth - 1) // label.depth
        self.k_tiles = slices * prod(n for _, n in self.outer)
        self.tile_loop = self._loop_around(mark) if self.k_tiles == ONE else None

        update = update_of(self.state.statements[place.leaf.statement].substituted(iterators).substituted(counted).body)
        counters = [K, *(variable for variable, _ in self.outer)]
        found = factors(update, set(counters), label.instruction, may_split=self.is_in_chain)
        assert update is not None
        if not variables_of(update.target).isdisjoint(counters) or update.target.guard != TRUE:
            raise IllegalSchedule(f"needs one element of {update.target.array} for all of {terms[0].name}")
        if not without(where, counters).intersect(without(where, [ROW, COLUMN])).is_subset(where):
            raise IllegalSchedule(
                "needs the same terms for each sum of a tile",
                detail="Padding one factor with zeros would let an infinity in the other spoil the sum.",
            )
        self.instruction: MatrixInstruction = found.instruction
        if not self.instruction.runs_on(architecture := self.state.device.architecture):
            needed = self.instruction.architecture
            raise IllegalSchedule(f"needs sm_{needed} for {label.instruction}, not sm_{architecture}")
        self.left, self.right = self._operands(found, where)
        self.left_position, self.scales = found.pair.index(self.left.value), found.scales
        if label.depth % self.instruction.depth:
            raise IllegalSchedule(f"needs a depth that is a multiple of {self.instruction.depth}, not {label.depth}")

    @property
    def steps(self) -> int:
        """The instructions along the terms of a slice. A lone slice may end in padding, which needs none."""
        most = self.label.depth // self.instruction.depth
        return next((n for n in range(1, most) if self._has_at_most(n * self.instruction.depth)), most)

    def position(self, dimension: str) -> Index:
        """A thread's or a lane's own along a dimension of the layout."""
        return index(self.variables[dimension]) if dimension in self.variables else ZERO

    def lane(self, dimension: str) -> Lane:
        return next(lane for lane in self.mapping.lanes[self.place] if lane.variable == self.variables[dimension])

    def owned(self) -> tuple[Index, Index]:
        """The row and the column whose sum a lane of a thread holds."""
        at = self.position
        pair = Ranges().between(self.variables["column.pair"], 0, 1)
        register = at("row.half") * 2 + at("column.pair")
        row, column = map(pair.simplify, SUMS.at(at("row.group"), at("column.member"), register))
        return (
            (at("row.warp") * self.lane("row.fragment").extent + at("row.fragment")) * ROWS + row,
            (at("column.warp") * self.lane("column.fragment").extent + at("column.fragment")) * COLUMNS + column,
        )

    def on_instances(self, value: Index) -> isl.PwAff:
        """`{ instance -> [value] }`, for an expression of the sizes and of the kernel's variables."""
        known: Mapping[str, isl.PwAff] = self.mapping.values[self.place]
        statement = self.state.statements[self.place.leaf.statement]
        if any(value.calls()) and (used := sorted(value.variables & known.keys())):
            inner = reduce(isl.MultiPwAff.flat_range_product, (isl.MultiPwAff.from_pw_aff(known[x]) for x in used))
            return to_function(value, None, used).pullback_multi_pw_aff(inner)
        moving = [(str(atom), factor) for atom, factor in value.terms if atom in known]
        found = statement.function(value.substitute({name: 0 for name, _ in moving}))
        for name, factor in moving:
            found = found.add(known[name].scale_val(val(factor)))
        return found

    def k_tile_start(self, k_tile: Index) -> tuple[Index, dict[str, Index]]:
        """The first `K` of a K tile, and its outer terms. Those change fastest, since neighbours often share data."""
        along_k, *others = delinearize(k_tile, (extent for _, extent in self.outer))
        return along_k * self.label.depth, dict(zip(dict(self.outer), others, strict=True))

    def whole(self, operand: MatrixOperand) -> isl.Set:
        """All that an active block's tiles of an operand have room for."""
        slices = self.k_tiles // prod(extent for _, extent in self.outer)
        sides = box([(operand.side, operand.extent), *self.outer])
        return self.active.intersect(sides).intersect(box([(K, slices * self.label.depth)]))

    def is_steady(self, operand: MatrixOperand) -> bool:
        """Whether one tile of the operand serves every iteration of the `tile_loop`."""
        if self.tile_loop is None:
            return False
        (variable,) = self.mapping.serial[self.tile_loop]
        at_any_time = without(operand.valid, [variable]).intersect(self.active)
        return variable not in variables_of(operand.value) and at_any_time.is_subset(operand.valid)

    def update(self) -> tuple[Update, isl.Set]:
        """The statement as the owner of a sum spells it, like the tile's other statements, and where there is a sum."""
        where, iterators = self.mapping.in_variables(self.place)
        update = update_of(self.state.statements[self.place.leaf.statement].substituted(iterators).body)
        assert update is not None
        return update, without(where, self.summed)

    def _has_at_most(self, terms: int) -> bool:
        return self._where.is_subset(to_sizes(less(index(K), terms)))

    def _loop_around(self, mark: Mark) -> Loop | None:
        """The innermost serial loop of the kernel around the mark, if copies may run ahead along it."""
        serial = [x for x in self.place.loops_above(mark) if x.is_serial and x not in self.mapping.region.host]
        if not serial or len(serial[-1].dims) > 1 or any(isinstance(x, Pipeline) for x in marks_under(serial[-1])):
            return None
        return serial[-1]

    def _checked_variables(self, mark: Mark) -> dict[str, str]:
        """The threads and the lanes must be those of the instruction, and hold every instance."""
        mapping, label = self.mapping, self.label
        layout, extents = layout_of(self.place, mark), owners(self.place)
        loops = sorted(layout, key=lambda loop: not str(loop.binding).startswith("thread"))
        expected = {dim: n for loop in loops for dim, n in zip(layout[loop], extents[loop], strict=True)}
        dims = [*mapping.thread_dims, *((lane.variable, index(lane.extent)) for lane in mapping.lanes[self.place])]
        where, _ = mapping.in_variables(self.place)
        inside = where.is_subset(box(dims).intersect(box([(dims[0][0], label.row_warps)])))
        rows = ROWS * label.row_warps * expected["row.fragment"]
        columns = COLUMNS * expected.get("column.warp", 1) * expected["column.fragment"]
        fits = [extent for _, extent in dims] == list(map(index, expected.values()))
        if not fits or (rows, columns) != (label.rows, label.columns) or not inside:
            raise IllegalSchedule(
                f"needs {self.place.leaf.statement} on the threads and lanes that tensorize gives it, and no others",
                detail="A matrix instruction fixes which thread holds which sum.",
            )
        return {dim: variable for dim, (variable, _) in zip(expected, dims, strict=True)}

    def _from_zero(self, where: isl.Set, spans: Sequence[Span]) -> tuple[isl.Set, dict[str, Index]]:
        """`where` with `K` and `outer` in place of the summation's variables, and those in terms of the new ones."""
        if not all(span.extent.is_constant for span in spans[:-1]):
            raise IllegalSchedule("needs constant extents for all but the innermost loop of the summation")
        self.outer = [(f"{K}{n}", max(span.extent.constant, 1)) for n, span in enumerate(spans[:-1])]
        counters = [*(variable for variable, _ in self.outer), K]
        values = {
            variable: span.first + index(counter) * span.stride
            for variable, counter, span in zip(self.summed, counters, spans, strict=True)
        }
        tied = where.intersect(to_sizes(all_of(*(equal(index(name), value) for name, value in values.items()))))
        return without(tied, self.summed).coalesce(), values

    def _operands(self, found: Factors, where: isl.Set) -> tuple[MatrixOperand, MatrixOperand]:
        def is_written(array: str) -> bool:
            return self.state.arrays[array].storage in self.mapping.written

        orders = found.pair, found.pair[::-1]
        fitting = [(a, b) for a, b in orders if COLUMN not in variables_of(a) and ROW not in variables_of(b)]
        if not fitting:
            raise IllegalSchedule("needs one factor that is the same along each row, and one along each column")
        left, right = fitting[0]
        is_held = self.is_in_chain and any(is_written(load.array) for load in loads_of(left))
        copied = [right] if is_held else [left, right]
        if any(factor.dtype != self.instruction.dtype for factor in copied):
            raise IllegalSchedule("needs two factors of bf16, unless the chain computes the one of f32 for its row")
        staged = {label.array for label in self.place.labels(Stage)}
        for array in (node.array for node in postorder([*copied, *found.scales]) if isinstance(node, Element)):
            if is_written(array):
                raise IllegalSchedule(f"needs factors that the kernel does not write, unlike {array}", array=array)
            if array in staged:
                raise IllegalSchedule(f"cannot stage {array}, which tensorize copies itself", array=array)
        return (
            MatrixOperand(left, ROW, self.label.rows, without(where, [COLUMN]).coalesce(), is_held),
            MatrixOperand(right, COLUMN, self.label.columns, without(where, [ROW]).coalesce()),
        )
