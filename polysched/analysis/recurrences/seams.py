"""A recurrence in chunks that start from predicted values, with the checks that make any prediction safe.

    for tile, chunk
      s = predicted[tile, chunk]                    # The first chunk has the true value.
      for t in the chunk: the old body
      missed[tile] |= s does not agree with what the next chunk starts from
    for t, only if some tile has missed: the old body, from the true value

Where every seam holds, the chunks together are a run of the old loop. Integers have to be equal there. Floats have to
be both NaN, or equal, or finite and close: within `sqrt(eps)` of the largest value that went into them in the chunk.
So a prediction can add no overflow and lose no NaN.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import ml_dtypes

from polysched.analysis.folds import converted
from polysched.analysis.recurrences.chunks import CHUNK, TERM, TILE, Axes, Axis, Chunks, Numbers, Row, entry_axis, once
from polysched.analysis.recurrences.entries import by_entry, formula_for
from polysched.analysis.recurrences.transition import TIME, Recurrence, Variable, depending_on_any, guarded
from polysched.model.dtypes import BOOL, BY_NAME, FLOAT32, FLOAT64, INT64, PARTS, is_complex, is_inexact, part_type
from polysched.model.expressions import (
    Apply,
    Checked,
    Element,
    Expression,
    IndexValue,
    constant,
    postorder,
    rewrite,
    substitute,
    where,
    with_parts,
)
from polysched.model.index import TRUE, Index, all_of, equal, negation
from polysched.model.statements import Assign

# By the symbol of each variable.
Starts = Mapping[Expression, Expression]
# An `or` of bools would load each one only after the last has been tested.
_FLAG = BY_NAME["u8"]


def checked_rows(chunks: Chunks, by_tile: Starts, by_chunk: Starts, kept: Sequence[str]) -> list[Row]:
    """The rows that give the loop's results, in nest 0, from predictions of each variable by `TILE` and by `CHUNK`.

    `kept` names an array like that of each of the `overwritten` elements, which saves it for a second run.
    """
    checked = _Checked(chunks, by_tile, by_chunk, kept)
    checked.run_chunks()
    checked.run_again()
    return checked.rows


class _Checked:
    """Lists the `rows`. The variables are held in `groups`, each of which is one array."""

    def __init__(self, chunks: Chunks, by_tile: Starts, by_chunk: Starts, kept: Sequence[str]) -> None:
        self.chunks, self.recurrence, self.by_tile, self.by_chunk = chunks, chunks.recurrence, by_tile, by_chunk
        self.rows: list[Row] = []
        self.groups: dict[str, list[Variable]] = {}
        for variable in self.recurrence.variables:
            self.groups.setdefault(variable.initial.array, []).append(variable)
        self.kept = {old: replace(old, array=name) for old, name in zip(self.recurrence.overwritten, kept, strict=True)}
        self.missed = chunks.temporary("missed", _FLAG, [chunks.tile_axis(0)])
        stored = [name for name, group in self.groups.items() if any(one.is_stored for one in group)]
        self.last = self._numbers("last", (), stored)

    def run_chunks(self) -> None:
        chunks, step, now = self.chunks, self.chunks.times.step, {TIME: self.chunks.time()}
        each = (chunks.tile_axis(0), chunks.chunk_axis(0))
        terms, held = (*each, chunks.term_axis(0)), self._numbers("chunk", each, self.groups)
        read = {old: chunks.temporary(f"{copy.array}_read", old.dtype, each) for old, copy in self.kept.items()}
        parts = self._entries(held) | read
        scales = {one: _scale(self.recurrence, one) for one in self.recurrence.variables if is_inexact(one.value.dtype)}
        peaks = self._peaks(each, scales.values())

        self.rows.append(Row("clear", each[:1], Assign(self.missed, constant(0, _FLAG))))
        for name, group in self.groups.items():
            self._assign("start", each, held[name], [self._start(one) for one in group])
        for numbers in peaks:
            self._assign("start", each, numbers, [constant(0, numbers.element.dtype)])
        for old, copy in self.kept.items():
            self.rows.append(Row("read", terms, Assign(read[old], substitute(old, now))))
            self.rows.append(Row("keep", terms, Assign(substitute(copy, now), read[old])))
        peak_of: dict[Expression, Expression] = {}
        for numbers, some in peaks.items():
            peak_of |= dict(zip(some, numbers.entries, strict=True))
            scale = by_entry([with_parts(one, parts, now) for one in some])
            self._assign("peak", terms, numbers, [_joined("fmax", [numbers.element, scale])])
        self._iterate(terms, held, read, chunks.time(), None)

        first, last = (chunks.time(term=term) for term in chunks.ends(chunks.size))
        has_next = chunks.times.reach(last + step, step)
        is_last = all_of(chunks.times.reach(first, step), negation(has_next))
        for name, numbers in self.last.items():
            self._assign("last", each, numbers, [held[name].element], is_last)
        for name, group in self.groups.items():
            peak = by_entry([peak_of[scales[one]] for one in group]) if group[0] in scales else None
            holds = _agree(held[name].element, by_entry([self._next_start(one) for one in group]), peak)
            is_missed = _joined("bitwise_or", [self.missed, converted(Apply(BOOL, "logical_not", (holds,)), _FLAG)])
            axes = (*each, *entry_axis(len(group), len(self.rows)))
            self.rows.append(Row("check", axes, Assign(self.missed, is_missed), has_next))

    def run_again(self) -> None:
        """The serial loop. It ends at once, by its exit, where no tile has missed."""
        chunks, times, block = self.chunks, self.chunks.times, (once(0),)
        missed, tiles = chunks.temporary("missed_any", _FLAG, []), replace(chunks.tile_axis(0), role="check")
        self.rows.append(Row("clear", block, Assign(missed, constant(0, _FLAG))))
        self.rows.append(Row("check", (*block, tiles), Assign(missed, _joined("bitwise_or", [missed, self.missed]))))

        has_missed = converted(missed, BOOL)
        held = self._numbers("again", block, self.groups)
        for name, group in self.groups.items():
            self._assign("start", block, held[name], [one.initial for one in group])
        time, done = times.lowest + TERM, TERM if times.step > 0 else times.length - 1 - TERM
        again = Axis("again", 0, TERM, times.length, times.contain(time), times.step)
        count = where(has_missed, IndexValue(INT64, times.length), constant(0, INT64))
        read = {old: substitute(copy, {TIME: time}) for old, copy in self.kept.items()}
        self._iterate((*block, again), held, read, time, Apply(BOOL, "less", (IndexValue(INT64, done), count)))
        for name, numbers in self.last.items():
            group = self.groups[name]
            if all(one.is_stored for one in group) and isinstance(
                home := formula_for([x.home for x in group]), Element
            ):
                self._assign(
                    "store", block, Numbers(home, len(group)), [where(has_missed, held[name].element, numbers.element)]
                )
                continue
            for one, serial, last in zip(group, held[name].entries, numbers.entries, strict=True):
                if one.is_stored:
                    self.rows.append(Row("store", block, Assign(one.home, where(has_missed, serial, last))))

    def _iterate(
        self,
        axes: Axes,
        held: Mapping[str, Numbers],
        read: Mapping[Element, Element],
        time: Index,
        test: Expression | None,
    ) -> None:
        """The old body at `time`, which has no effect unless the `test` holds.

        It works on the variables that are `held`, and on what has been `read` of the elements that it overwrites.
        """
        parts, now = self._entries(held), {TIME: time}
        parts.update(read.items())
        following = self._numbers(f"{axes[-1].role}_next", axes[:-1], self.groups)

        def tested(value: Expression, target: Element) -> Expression:
            return value if test is None else where(test, rewrite(value, _unchecked), target)

        for name, group in self.groups.items():
            values = [with_parts(one.next, parts, now) for one in group]
            self._assign(
                "next", axes, following[name], values if test is None else [rewrite(x, _unchecked) for x in values]
            )
        computed = self._entries(following)
        parts |= {one.next: computed[one.value] for one in self.recurrence.variables if one.next.children}
        for store in self.recurrence.stores:
            target = substitute(store.target, now)
            self.rows.append(Row("store", axes, Assign(target, tested(with_parts(store.value, parts, now), target))))
        for name, numbers in held.items():
            self._assign("advance", axes, numbers, [tested(following[name].element, numbers.element)])

    def _start(self, variable: Variable) -> Expression:
        chunks, step = self.chunks, self.chunks.times.step
        of_tile = _chosen(chunks.has_tile(TILE - step), self.by_tile[variable.value], variable.initial)
        return _chosen(equal(CHUNK, chunks.ends(chunks.count)[0]), of_tile, self.by_chunk[variable.value])

    def _next_start(self, variable: Variable) -> Expression:
        """`_start` of the chunk after this one."""
        step, is_last = self.chunks.times.step, equal(CHUNK, self.chunks.ends(self.chunks.count)[1])
        of_tile = substitute(self.by_tile[variable.value], {str(TILE): TILE + step})
        return _chosen(is_last, of_tile, substitute(self.by_chunk[variable.value], {str(CHUNK): CHUNK + step}))

    def _numbers(self, purpose: str, axes: Axes, groups: Iterable[str]) -> dict[str, Numbers]:
        found = {}
        for name in groups:
            group = self.groups[name]
            found[name] = self.chunks.numbers(f"{name}_{purpose}", group[0].value.dtype, axes, len(group))
        return found

    def _entries(self, held: Mapping[str, Numbers]) -> dict[Expression, Expression]:
        pairs = (pair for name, group in self.groups.items() for pair in zip(group, held[name].entries, strict=True))
        return {variable.value: entry for variable, entry in pairs}

    def _peaks(self, axes: Axes, scales: Iterable[Expression]) -> dict[Numbers, list[Expression]]:
        """An array for the different `scales` of each dtype."""
        distinct, found = list(dict.fromkeys(scales)), dict[Numbers, list[Expression]]()
        for dtype in dict.fromkeys(scale.dtype for scale in distinct):
            some = [scale for scale in distinct if scale.dtype == dtype]
            found[self.chunks.numbers(f"peak_{dtype}" if found else "peak", dtype, axes, len(some))] = some
        return found

    def _assign(
        self, purpose: str, axes: Axes, target: Numbers, values: Sequence[Expression], condition: Index = TRUE
    ) -> None:
        self.rows.append(replace(target.assigned(purpose, axes, values, len(self.rows)), condition=condition))


def _chosen(condition: Index, then: Expression, otherwise: Expression) -> Expression:
    """`where`, which reads only what the side that it takes needs."""
    return where(condition, guarded(then, condition), guarded(otherwise, negation(condition)))


def _unchecked(node: Expression) -> Expression:
    """The chunks have reported every fault, and a check would keep the serial loop from ending early."""
    return where(node.valid, node.value, constant(0, node.dtype)) if isinstance(node, Checked) else node


def _joined(operation: str, values: Sequence[Expression]) -> Expression:
    return reduce(lambda a, b: Apply(a.dtype, operation, (a, b)), values)


def _real_parts(value: Expression) -> list[Expression]:
    return [Apply(part_type(value.dtype), part, (value,)) for part in PARTS] if is_complex(value.dtype) else [value]


def _scale(recurrence: Recurrence, variable: Variable) -> Expression:
    """The largest magnitude whose rounding reaches `variable` in an iteration: of the variables and their sums."""
    reaching = {variable, *recurrence.sources(variable)}
    sources = [one for one in recurrence.variables if one in reaching]
    values, nodes = [one.value for one in sources], postorder(one.next for one in sources)
    changing = depending_on_any(values, nodes)
    sums = [node for node in nodes if isinstance(node, Apply) and node.operation in ("add", "subtract")]
    rounded = [*values, *(node for node in sums if node in changing)]
    parts = [part for value in rounded if is_inexact(value.dtype) for part in _real_parts(value)]
    dtype = FLOAT64 if any(part.dtype == FLOAT64 for part in parts) else FLOAT32
    return _joined("fmax", [Apply(dtype, "absolute", (converted(part, dtype),)) for part in parts])


def _agree(reached: Expression, predicted: Expression, peak: Expression | None) -> Expression:
    """Whether a chunk may start from `predicted`, where the one before has `reached` a value by way of a `peak`."""
    if peak is None:
        return Apply(BOOL, "equal", (reached, predicted))
    wide, limits = peak.dtype, ml_dtypes.finfo(part_type(reached.dtype))  # type: ignore[no-untyped-call]
    scale = Apply(wide, "fmax", (peak, constant(limits.smallest_normal, wide)))
    room = Apply(wide, "multiply", (scale, constant(float(limits.eps) ** 0.5, wide)))
    tests = []
    for pair in zip(_real_parts(reached), _real_parts(predicted), strict=True):
        ends = tuple(converted(part, wide) for part in pair)
        gap = Apply(wide, "absolute", (Apply(wide, "subtract", ends),))
        is_close = _joined("logical_and", [Apply(BOOL, "less_equal", (gap, room)), Apply(BOOL, "isfinite", (room,))])
        are_nan = _joined("logical_and", [Apply(BOOL, "isnan", (end,)) for end in ends])
        tests.append(_joined("logical_or", [is_close, Apply(BOOL, "equal", ends), are_nan]))
    return _joined("logical_and", tests)
