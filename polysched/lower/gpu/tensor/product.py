"""Match what lies under a `Tensorize` mark against the access relations of its instruction."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import islpy as isl

from polysched.analysis.accumulation import unmarked
from polysched.analysis.folds import Update, update_of
from polysched.analysis.spans import Span, fixed_span, in_variables, keeping, without
from polysched.errors import IllegalSchedule
from polysched.lower.gpu.tensor.factors import Factors, factors
from polysched.lower.gpu.tensor.owners import owners
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Work, box, over
from polysched.model.affine import to_sizes
from polysched.model.dtypes import FLOAT32
from polysched.model.expressions import Apply, Element, Expression, postorder, substitute, variables_of
from polysched.model.index import TRUE, ZERO, Index, all_of, delinearize, equal, index
from polysched.model.instructions import COLUMNS, ROWS, SUMS, MatrixInstruction
from polysched.model.marks import Stage, Tensorize
from polysched.model.ranges import Ranges
from polysched.model.tree import Leaf, Loop, Mark, Place, chain
from polysched.polyhedra.sets import val

# The coordinates of a tile. No loop or size has such a name.
ROW, COLUMN, K = "@row", "@column", "@k"


@dataclass(frozen=True, eq=False)
class MatrixOperand:
    """A factor, as a function of `side` (`ROW` or `COLUMN`), `K` and the outer terms. It is zero unless `valid`."""

    value: Expression
    side: str
    extent: int
    valid: isl.Set


class TileProduct:
    """One block's tile of sums, in the coordinates of the instruction. Making one raises if they do not match.

    The block has something to do where it is `active`, and then takes `k_tiles` slices of `depth` terms. `K` counts
    the innermost loop of the summation, and the variables of `outer` count the others.
    """

    def __init__(self, mapping: ThreadMapping, mark: Mark, label: Tensorize) -> None:
        self.mapping, self.state, self.label = mapping, mapping.state, label
        self.place, terms = self._summation(mark)
        statement = self.state.statements[self.place.leaf.statement]
        self.summed = mapping.serial_variables(terms)
        serial = mapping.serial_variables(self.place.loops_above(mark))
        uniform = [*self.state.sizes.names, *serial, *mapping.block_variables]
        self._check_threads()

        values = {name: value for name, value in mapping.values[self.place].items() if name in uniform + self.summed}
        where, iterators = in_variables(self.place, values | self._coordinates(), self.state)
        where = self.state.sizes.given(where).intersect(box(mapping.block_dims))
        self.active = keeping(where, uniform).coalesce()
        spans = [fixed_span(over(where, "K", [variable]).reset_tuple_id(), uniform) for variable in self.summed]
        where, counted = self._from_zero(where, spans)
        self.k_tiles = (spans[-1].extent + label.depth - 1) // label.depth * prod(n for _, n in self.outer)

        update = update_of(statement.substituted(iterators).substituted(counted).body)
        counters = [K, *(variable for variable, _ in self.outer)]
        found = factors(update, set(counters), label.instruction)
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
        self._scales = found.scales
        if label.depth % self.instruction.depth:
            raise IllegalSchedule(f"needs a depth that is a multiple of {self.instruction.depth}, not {label.depth}")

    def k_tile_start(self, k_tile: Index) -> tuple[Index, dict[str, Index]]:
        """The first `K` of a K tile, and its outer terms. Those change fastest, since neighbours often share data."""
        along_k, *others = delinearize(k_tile, (extent for _, extent in self.outer))
        return along_k * self.label.depth, dict(zip(dict(self.outer), others, strict=True))

    def whole(self, operand: MatrixOperand) -> isl.Set:
        """All that an active block's tiles of an operand have room for."""
        slices = self.k_tiles // prod(extent for _, extent in self.outer)
        sides = box([(operand.side, operand.extent), *self.outer])
        return self.active.intersect(sides).intersect(box([(K, slices * self.label.depth)]))

    def added(self, total: Element) -> Work:
        """The work that adds each finished sum, which is `total` in its owner, to the accumulator."""
        where, iterators = self.mapping.in_variables(self.place)
        where = without(where, self.summed)
        at = dict(zip((ROW, COLUMN), self._owned(), strict=True))
        value: Expression = total
        for scale in self._scales:
            value = Apply(FLOAT32, "multiply", (substitute(scale, at), value))
        # Spelled as the tile's other statements spell it, so that they may all keep it in one register.
        update = update_of(self.state.statements[self.place.leaf.statement].substituted(iterators).body)
        assert isinstance(update, Update)
        return Work((update.operator.into(update.target, value),), where, (*self.mapping.lanes[self.place],))

    def _summation(self, mark: Mark) -> tuple[Place, list[Loop]]:
        terms = chain(unmarked(mark.child)[1])
        if not terms or not isinstance(terms[-1].child, Leaf) or any(x.binding or x.vector or x.unroll for x in terms):
            raise IllegalSchedule("needs a summation of plain serial loops, with one statement and nothing else in it")
        (place,) = self.state.places_under(mark)
        return place, terms

    def _check_threads(self) -> None:
        """The threads and the lanes must be those of the instruction, and hold every instance."""
        mapping, expected = self.mapping, [n for counts in owners(self.place).values() for n in counts]
        dims = [*mapping.thread_dims, *((lane.variable, index(lane.extent)) for lane in mapping.lanes[self.place])]
        where, _ = mapping.in_variables(self.place)
        inside = where.is_subset(box(dims).intersect(box([(dims[0][0], self.label.row_warps)])))
        tile = ROWS * self.label.row_warps * expected[4], COLUMNS * expected[1] * expected[5]
        fits = [extent for _, extent in dims] == list(map(index, expected))
        if not fits or tile != (self.label.rows, self.label.columns) or not inside:
            raise IllegalSchedule(
                f"needs {self.place.leaf.statement} on the threads and lanes that tensorize gives it, and no others",
                detail="A matrix instruction fixes which thread holds which sum.",
            )

    def _owned(self) -> tuple[Index, Index]:
        """The row and the column whose sum a lane of a thread holds."""
        row_warp, column_warp, group, member = map(index, self.mapping.thread_variables)
        lanes = self.mapping.lanes[self.place]
        down, across, half, pair = (index(lane.variable) for lane in lanes)
        row, column = map(Ranges().between(lanes[3].variable, 0, 1).simplify, SUMS.at(group, member, half * 2 + pair))
        return (
            (row_warp * lanes[0].extent + down) * ROWS + row,
            (column_warp * lanes[1].extent + across) * COLUMNS + column,
        )

    def _coordinates(self) -> dict[str, isl.PwAff]:
        """`{ instance -> [row] }` and `{ instance -> [column] }`, from where the tree runs each instance."""
        values, found = self.mapping.values[self.place], {}
        for name, position in zip((ROW, COLUMN), self._owned(), strict=True):
            found[name] = self.state.statements[self.place.leaf.statement].function(ZERO)
            for variable, factor in position.terms:
                found[name] = found[name].add(values[str(variable)].scale_val(val(factor)))
        return found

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
        orders = found.pair, found.pair[::-1]
        fitting = ((a, b) for a, b in orders if COLUMN not in variables_of(a) and ROW not in variables_of(b))
        if (pair := next(fitting, None)) is None:
            raise IllegalSchedule("needs one factor that is the same along each row, and one along each column")
        staged = {label.array for label in self.place.labels(Stage)}
        for array in (node.array for node in postorder([*pair, *found.scales]) if isinstance(node, Element)):
            if self.state.arrays[array].storage in self.mapping.written:
                raise IllegalSchedule(f"needs factors that the kernel does not write, unlike {array}", array=array)
            if array in staged:
                raise IllegalSchedule(f"cannot stage {array}, which tensorize copies itself", array=array)
        return (
            MatrixOperand(pair[0], ROW, self.label.rows, without(where, [COLUMN]).coalesce()),
            MatrixOperand(pair[1], COLUMN, self.label.columns, without(where, [ROW]).coalesce()),
        )
