"""Spell a chain's one pass out as statements: a tile of columns at a time, and perhaps in chunks.

    for row
      start the totals
      for tile
        for column: the tables, and the values that several folds need
        note the totals that references come from;  for column: fold the absolute totals
        work out the references and their steps;  repair the relative totals
        for column: the weights;  for column: fold the relative totals
        for width: repair a total that has a width;  for column: fold it
      the results

With chunks, each chunk of each row does that up to the results. A second nest then folds the chunks' totals as if they
were columns, each repaired from its own references to the row's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count, groupby

from polysched.analysis.chains.masks import busy_tiles, mask_of
from polysched.analysis.chains.reading import COLUMN, Chain
from polysched.analysis.chains.repairs import Summary, same_across
from polysched.analysis.chains.totals import Earlier, Total, totals_in
from polysched.analysis.expansions import Expansion, Line
from polysched.analysis.folds import Operator, converted
from polysched.analysis.spans import fixed_span, outer_names
from polysched.model.dtypes import FLOAT32, INT64, DType, is_float
from polysched.model.expressions import (
    Apply,
    Constant,
    Element,
    Expression,
    IndexValue,
    constant,
    postorder,
    test,
    variables_of,
    where,
    with_parts,
)
from polysched.model.index import (
    TRUE,
    Index,
    all_of,
    at_least,
    equal,
    index,
    less,
    maximum,
    minimum,
    negation,
    select,
)
from polysched.model.state import State
from polysched.model.statements import Assign, substituted
from polysched.model.tree import Loop, Place
from polysched.polyhedra.sets import SET, axis

CHUNK, TILE = "@chunk", "@tile"
_CONTINUOUS = {"add", "subtract", "multiply", "divide", "negative", "exp", "tanh", "cast", "where"}

# The element that holds each total, and each part that is computed once.
Held = dict[Expression, Expression]


def one_pass(state: State, top: Loop, statements: Sequence[str], size: int, chunk: int | None, rows: int) -> "OnePass":
    """What takes the place of `top`, a loop of one iteration with a nest for each statement of the chain."""
    chain = Chain(state, statements, state.places_under(top)[0].loops_above(top))
    return OnePass(Summary(chain), top, size, chunk, rows)


class OnePass(Expansion):
    """Tiles have `size` columns, and chunks so many tiles. Groups of `rows` rows leave out the same masked tiles."""

    def __init__(self, summary: Summary, top: Loop, size: int, chunk: int | None, rows: int) -> None:
        super().__init__(summary.chain.state, top)
        self.summary, self.chain, self.size = summary, summary.chain, size
        chain, columns = self.chain, self.chain.extents[COLUMN]
        self.extents = chain.extents | {TILE: (columns + size - 1) // size}
        # The condition that comes with each axis.
        start = index(TILE) * size
        self.only = {TILE: TRUE, COLUMN: all_of(at_least(index(COLUMN), start), less(index(COLUMN), start + size))}
        self.only[COLUMN] = all_of(self.only[COLUMN], chain.has_column)
        self.spoilt: dict[Total, Expression] = {}
        self._name = chain.folds[-1].target.array
        self._numbers = count(1)
        self._run = min(filter(None, (self.state.statements[link.main.name].run for link in chain.folds)), default=None)
        self._narrow(rows)
        if chunk is None:
            lines, held = self._tiles(chain.rows)
            self.nests.append(("pass", [*lines, *self._results(held)]))
            return
        self.extents[CHUNK] = (columns + size * chunk - 1) // (size * chunk)
        self.only[TILE] = all_of(self.only[TILE], equal(index(TILE) // chunk, index(CHUNK)))
        lines, partial = self._tiles([*chain.rows, CHUNK])
        for total in (total for total in summary.totals if not self._width(total)):
            # Only the copy outlives the pass, so the total stays in a register. Neighbouring rows store side by side.
            kept = self._element("partial", total.dtype, chain.rows, by_chunk=True)
            lines.append(self._assignment("keep", kept, partial[total], [*chain.rows, CHUNK]))
            partial[total] = kept
        self.nests.append(("pass", lines))
        lines, held = self._joined(partial)
        self.nests.append(("join", [*lines, *self._results(held)]))

    def _narrow(self, together: int) -> None:
        """Keep each group of rows to the tiles from the first that has work for it to the last."""
        chain, mask = self.chain, mask_of(self.summary)
        if mask and mask.spoils and all_of(chain.has_row, chain.has_column) != TRUE:
            mask = None  # The look at the factors goes over a rectangle.
        is_busy = all_of(chain.has_column, negation(mask.is_idle) if mask else TRUE)
        run = busy_tiles(chain, is_busy, self.size, together) if is_busy != TRUE else None
        if run is None:
            return
        self.only[TILE] = run.holds(index(TILE))
        for total, is_bad in mask.spoils.items() if mask else ():
            end = (minimum(*run.lasts) + 1) * self.size if run.lasts else self.extents[COLUMN]
            latest = self._look_ahead(is_bad, "maximum", -1)
            is_after = test("greater_equal", latest, IndexValue(INT64, select(run.exists, maximum(end, 0), 0)))
            self.spoilt[total] = is_after
            if run.firsts:
                earliest = self._look_ahead(is_bad, "minimum", 2**63 - 1)
                is_before = test("less", earliest, IndexValue(INT64, maximum(*run.firsts) * self.size))
                self.spoilt[total] = test("logical_or", is_before, is_after)

    def _look_ahead(self, is_bad: Expression, extreme: str, nowhere: int) -> Element:
        """A nest that finds the first or the last column where a factor is not finite."""
        used = variables_of(is_bad) - {COLUMN}
        axes = [name for name in dict.fromkeys((*self.chain.rows, *self.extents)) if name in used]
        found, levels = self._element("not_finite", INT64, axes), [self._fresh(name) for name in axes]
        place = where(is_bad, IndexValue(INT64, index(COLUMN)), constant(nowhere, INT64))
        start = self._assignment("look", found, constant(nowhere, INT64), levels)
        fold = self._line("look", Operator(extreme, INT64).into(found, place), [*levels, self._fresh(COLUMN)])
        self.nests.append(("look", [replace(line, only=TRUE) for line in (start, fold)]))
        return found

    def _tiles(self, rows: Sequence[str]) -> tuple[list[Line], Held]:
        """The lines of a row, or of one chunk of it."""
        summary, tile = self.summary, [*rows, TILE]
        lines, held = self._started(rows)
        for link in self.chain.tables:
            cells = [*tile, self._fresh(COLUMN)]
            depth = [self._fresh(name) for name in self.chain.own_axes(link.main)]
            lines += [self._line("table", link.start.body, cells)] if link.start else []
            line = self._line("table", link.main.body, [*cells, *depth])
            lines.append(replace(line, run=self.state.statements[link.main.name].run))
        values = {part: purpose for part, purpose in summary.of_cells.items() if not totals_in(part)}
        lines += self._parts(values, held, tile, is_of_cells=True)

        absolute = [total for total in summary.totals if not total.is_relative]
        noted = [node for node in postorder(summary.repairs.values()) if isinstance(node, Earlier)]
        for node in dict.fromkeys(noted):
            if node.total.is_relative or self._width(node.total):
                held[node] = held[node.total]
            else:
                held[node] = self._element("earlier", node.dtype, rows)
                lines.append(self._assignment("note", held[node], held[node.total], tile))
        late = [total for total in absolute if self._width(total)]
        lines += self._folds([total for total in absolute if total not in late], held, tile)
        lines += self._parts(summary.of_rows, held, tile, rows)
        lines += self._parts(
            {x: y for x, y in summary.of_cells.items() if x not in values}, held, tile, is_of_cells=True
        )
        return lines + self._folds([*summary.repairs, *late], held, tile), held

    def _folds(self, totals: Sequence[Total], held: Held, tile: Sequence[str]) -> list[Line]:
        """Repair the totals, and give them the terms of a tile. Those of one width share their loops."""
        lines = []
        for width, group in groupby(sorted(totals, key=self._width), self._width):
            some, own = list(group), [*tile, *map(self._fresh, width)]
            for total in (total for total in some if total.is_relative):
                lines.append(
                    self._assignment("repair", held[total], with_parts(self.summary.repairs[total], held), own)
                )
            counted = [total for total in some if self._is_a_count(total)]
            for total in counted:
                columns = minimum(self.extents[COLUMN] - index(TILE) * self.size, self.size)
                lines.append(self._line("count", _into(total, held, IndexValue(total.dtype, columns)), own))
            cells = [*own, self._fresh(COLUMN)]
            for total in (total for total in some if total not in counted):
                line = self._line("fold", _into(total, held, with_parts(total.term, held)), cells)
                lines.append(replace(line, run=self._run) if total.operator.sums else line)
        return lines

    def _is_a_count(self, total: Total) -> bool:
        return total.operation == "add" and total.term is constant(1, total.dtype) and self.chain.has_column == TRUE

    def _joined(self, partial: Held) -> tuple[list[Line], Held]:
        """The lines that fold the `partial` totals of a row's chunks."""
        summary, rows = self.summary, self.chain.rows
        lines, held = self._started(rows)
        held |= {Earlier(total.dtype, total): partial[total] for total in summary.totals}
        for is_relative in False, True:
            if is_relative:
                steady = {
                    x: y for x, y in summary.of_rows.items() if not any(isinstance(z, Earlier) for z in postorder([x]))
                }
                lines += self._parts(steady, held, rows, rows)
            totals = [total for total in summary.totals if total.is_relative == is_relative]
            for width, group in groupby(sorted(totals, key=self._width), self._width):
                axes = [*rows, *map(self._fresh, width), self._fresh(CHUNK)]
                for total in group:
                    term = with_parts(summary.repairs[total], held) if is_relative else partial[total]
                    lines.append(self._line("join", _into(total, held, term), axes))
        return lines, held

    def _started(self, rows: Sequence[str]) -> tuple[list[Line], Held]:
        """A new temporary for each total, and the lines that start them."""
        totals, lines = self.summary.totals, []
        held: Held = {total: self._element(_role(total), total.dtype, [*rows, *self._width(total)]) for total in totals}
        for width, group in groupby(sorted(totals, key=self._width), self._width):
            axes = [*rows, *map(self._fresh, width)]
            lines += [self._assignment("start", held[total], total.operator.neutral, axes) for total in group]
        return lines, held

    def _results(self, held: Held) -> list[Line]:
        """Each of the source's folds, from its own start. Later ones read the earlier ones, as they did."""
        chain, lines = self.chain, []
        final: Held = {total: held[total] for total in self.summary.totals}
        for total, is_spoilt in self.spoilt.items():
            final[total] = where(is_spoilt, constant(float("nan"), total.dtype), final[total])
        with_columns = chain.cells.project_out(SET, chain.cells.dim(SET) - 1, 1).coalesce()
        has_columns = chain.condition(with_columns, chain.rows, chain.row_points)
        for link in chain.folds:
            operator, result = link.update.operator, with_parts(self.summary.results[link], final)
            if widths := chain.own_axes(link.main):
                scales: Held = {}
                lines += self._parts(
                    dict.fromkeys(same_across(result, widths), "scale"), scales, chain.rows, chain.rows
                )
                result = with_parts(result, scales)
            start = link.start.body.value if link.start else link.target
            if converted(start, operator.dtype) is not operator.neutral:
                result = operator(converted(start, operator.dtype), result)
            result = converted(result, link.target.dtype)
            axes = [*chain.rows, *map(self._fresh, chain.own_axes(link.main))]
            if link.start:
                lines.append(self._assignment("result", link.target, where(has_columns, result, start), axes))
            else:
                lines.append(self._line("result", Assign(link.target, result), axes, has_columns))
        return lines

    def _parts(
        self,
        parts: Mapping[Expression, str],
        held: Held,
        axes: Sequence[str],
        shape: Sequence[str] = (),
        is_of_cells: bool = False,
    ) -> list[Line]:
        """Compute each part once, the inner ones first, and note where it is held."""
        lines = []
        value: Expression
        if is_of_cells:
            axes, shape = [*axes, self._fresh(COLUMN)], [*self.chain.rows, COLUMN]
        for part in postorder(parts):
            if part in parts and isinstance(value := with_parts(part, held), Apply):
                held[part] = self._element(parts[part], part.dtype, shape)
                if is_of_cells and self.summary.has_half_weights:
                    value = _roughly(value, is_weight=bool(totals_in(part)))
                lines.append(self._assignment(parts[part], held[part], value, axes))
        return lines

    def _width(self, total: Total) -> list[str]:
        """The axes of a total beside the rows."""
        return [name for name in self.chain.width_axes if name in variables_of(total.term)]

    def _element(self, purpose: str, dtype: DType, axes: Sequence[str], by_chunk: bool = False) -> Element:
        """A new temporary over `axes`, with a copy for each iteration of those loops around that the results have."""
        moving = {name for link in self.chain.folds for name in variables_of(link.target)}
        subscripts, extents = ([index(CHUNK)], [self.extents[CHUNK]]) if by_chunk else ([], [])
        for position, name in enumerate(outer_names(self.outer)):
            if name in moving:
                span = fixed_span(axis(self.chain.iterations, position), self.state.sizes.names)
                subscripts.append(span.position(index(name)))
                extents.append(span.extent)
        array = self.array(f"{self._name}_{purpose}", dtype, [*extents, *(self.extents[name] for name in axes)])
        return Element(dtype, array.name, (*subscripts, *map(index, axes)))

    def _fresh(self, name: str) -> str:
        """A new loop along an axis. Lines share a loop only if they have the same name for it."""
        return f"{name}#{next(self._numbers)}"

    @property
    def _places(self) -> tuple[Place, ...]:
        return tuple(member.place for member in reversed(self.chain.members))

    def _assignment(self, purpose: str, target: Expression, value: Expression, levels: Sequence[str]) -> Line:
        assert isinstance(target, Element)
        return self._line(purpose, Assign(target, value), levels)

    def _line(self, purpose: str, body: Assign, levels: Sequence[str], only: Index = TRUE) -> Line:
        """`levels` are axes, or what `_fresh` has made of them."""
        axes = {level: level if level in self.extents else level.rpartition("#")[0] for level in levels}
        renaming = {name: index(level) for level, name in axes.items()}
        only = all_of(only, self.chain.has_row, *(self.only.get(name, TRUE) for name in axes.values()))
        renamed = substituted(body, renaming)
        assert isinstance(renamed, Assign)
        extents = tuple((level, self.extents[name]) for level, name in axes.items())
        return Line(purpose, renamed, self._places, self.outer, extents, only.substitute(renaming))


def _into(total: Total, held: Held, term: Expression) -> Assign:
    element = held[total]
    assert isinstance(element, Element)
    return total.operator.into(element, term)


def _role(total: Total) -> str:
    return {"add": "sum", "greater": "maximum", "less": "minimum"}.get(total.operation, total.operation)


def _roughly(value: Expression, is_weight: bool) -> Expression:
    """For weights that meet halves: an exponential that is good to 2^-16, and no division by a constant.

    What a test, a subscript or a step such as `floor` reads keeps its bits, since the last one may decide there.
    """

    def is_abrupt(node: Expression) -> bool:
        return not (isinstance(node, Apply) and is_float(node.dtype) and node.operation in _CONTINUOUS)

    rough: Held = {}
    for node in postorder([value], is_abrupt):
        rough[node] = node.rebuilt(lambda child: rough.get(child, child), lambda subscript: subscript)
        match rough[node]:
            case Apply(dtype, "exp", operands) if dtype == FLOAT32 and is_weight:
                rough[node] = Apply(dtype, "rough_exp", operands)
            case Apply(dtype, "divide", (x, Constant(value=by))) if dtype == FLOAT32 and 2**-64 < abs(by) < 2**64:
                rough[node] = Apply(dtype, "multiply", (x, constant(1 / by, dtype)))
    return rough.get(value, value)
