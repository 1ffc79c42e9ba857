"""A left factor that goes to the instruction in registers, from the results of an earlier product.

A thread's sums of two neighbouring fragments are the very elements that it has to give to an instruction of 16 terms:

    sums of s[i, j]      row = group + 8*half      j = 8*fragment + 2*member + pair
    factor e[i, j]       the same, with each pair rounded to halves in one register

So each thread computes the factor for the terms that it would hold as columns, and no value leaves its thread.

A float32 beside a bfloat16 goes in two pieces, with a product each: a bfloat16 that lies just below it, and the rest,
rounded. Together they are off by at most 2^-16 of it. Both have its sign, and neither is 0 unless it is below the
normal numbers, so an infinity in the other factor stays one. With `fastmath` it is one piece, rounded.
"""

from dataclasses import replace

import islpy as isl

from polysched.analysis.folds import converted, update_of
from polysched.analysis.spans import in_variables, without
from polysched.errors import IllegalSchedule
from polysched.lower.gpu.items import work_over
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.tensor.factors import factors
from polysched.lower.gpu.tensor.product import COLUMN, TileProduct
from polysched.lower.gpu.tensor.sums import ORDER
from polysched.lower.lowered import Work, box
from polysched.model.dtypes import BY_NAME, FLOAT32, NAMES
from polysched.model.expressions import Apply, Element, Expression, constant, loads_of
from polysched.model.index import ONE, ZERO, Index, index
from polysched.model.instructions import COLUMNS, MEMBERS
from polysched.model.statements import Assign, Instruction
from polysched.polyhedra.sets import quotient, val


class HeldFactor:
    """`works` fill so many `words` of each of the `pieces`, in the `threads` that hold sums."""

    def __init__(self, product: TileProduct, allocator: Allocator, threads: isl.Set) -> None:
        name = product.place.leaf.statement
        if product.instruction.dtype == FLOAT32:
            raise IllegalSchedule(f"needs halves for a factor that the kernel computes, as {name} has")
        if product.k_tiles != ONE:
            depth = product.label.depth
            raise IllegalSchedule(f"needs one loop of at most {depth} terms in {name}, whose factor is in registers")
        self.product = product
        across = replace(product.lane("column.fragment"), extent=product.steps * product.instruction.depth // COLUMNS)
        lanes = tuple(across if x.variable == across.variable else x for x in product.mapping.lanes[product.place])
        ordered = [across if dim == "column.fragment" else product.lane(dim) for dim in ORDER]
        value, where = self._in_threads()
        origin = loads_of(value)[0].array

        floats = allocator.by_lanes(origin, "factor", FLOAT32, ordered)
        self.words = ordered[0].extent * across.extent * 2
        cleared = work_over(Assign(floats, constant(0, FLOAT32)), threads, *lanes)
        computed = Work((Assign(floats, _before_rounding(value)),), where, lanes)
        first = replace(floats, subscripts=(*floats.subscripts[:-1], ZERO))
        is_split = value.dtype == FLOAT32 and not product.state.fastmath
        purposes = ("high", "low") if is_split else ("pairs",)
        self.pieces = tuple(allocator.by_lanes(origin, purpose, BY_NAME["u32"], ordered[:-1]) for purpose in purposes)
        helper = f"{'split' if is_split else 'round'}_to_{NAMES[product.instruction.dtype]}_pair"
        rounding = Instruction(helper, self.pieces, (first,), (), False)
        filled = [computed] if cleared.where.is_subset(where) else [cleared, computed]
        self.works = [*filled, work_over(rounding, threads, *lanes[:-1])]

    def fragments(self, down: Index, step: Index) -> list[Element]:
        """For each piece, the first of the four words that one instruction takes."""
        return [replace(piece, subscripts=(down, step * 2, ZERO)) for piece in self.pieces]

    def _in_threads(self) -> tuple[Expression, isl.Set]:
        """The factor, and where it exists, in the variables of the thread and the lane that compute it."""
        product, mapping, place = self.product, self.product.mapping, self.product.place
        k = product.on_instances(product.spans[-1].position(index(product.summed[-1])))
        as_column = {
            product.variables["column.member"]: quotient(k, 2).mod_val(val(MEMBERS)),
            product.variables["column.fragment"]: quotient(k, COLUMNS),
            product.variables["column.pair"]: k.mod_val(val(2)),
        }
        values = {name: value for name, value in mapping.values[place].items() if name not in product.summed}
        values |= as_column | {COLUMN: product.on_instances(product.owned()[1])}
        where, iterators = in_variables(place, values, product.state)
        update = update_of(product.state.statements[place.leaf.statement].substituted(iterators).body)
        value = factors(update, as_column.keys(), product.label.instruction, may_split=True).pair[product.left_position]

        targets = (mapping.state.statements[leaf.statement].accesses[-1].array for leaf in product.mark.contents.leaves)
        sums = {mapping.state.arrays[array].storage for array in targets}
        for load in loads_of(value):
            if (storage := mapping.state.arrays[load.array].storage) in sums:
                raise IllegalSchedule(f"needs factors that the summation does not write, unlike {load.array}")
            mapping.read_at[place, storage] = as_column
        return value, without(where, [COLUMN]).intersect(box(mapping.thread_dims)).coalesce()


def _before_rounding(half: Expression) -> Expression:
    """A float32 that rounds to `half`, if that is not one already."""
    if isinstance(half, Apply) and half.operation == "cast" and half.operands[0].dtype == FLOAT32 != half.dtype:
        return half.operands[0]
    return converted(half, FLOAT32)
