"""Predict the values from which each chunk of a recurrence starts: up a tree of summaries, and down again.

    for tile                                        up:     iterations -> chunks -> tiles -> groups
      sum up each chunk, and fold those
    once
      fold each group of tiles, scan the groups, and scan the tiles of each
    for tile                                        down:   groups -> tiles -> chunks
      sum up each chunk again, and scan those

A chunk's summary is computed twice so that it need not leave its block. A single tile needs only the last phase.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count

from polysched.analysis.folds import converted
from polysched.analysis.recurrences.chunks import CHUNK, TILE, Axes, Axis, Chunks, Numbers, Row, entry_axis, once
from polysched.analysis.recurrences.summaries import Layer, Prediction
from polysched.analysis.recurrences.transition import TIME
from polysched.analysis.semirings import Values
from polysched.model.expressions import Expression, constant, loads_of, substitute, with_parts
from polysched.model.index import ONE, Index, index
from polysched.model.statements import Assign

GROUP, MEMBER = index("@group"), index("@member")

# What each variable is predicted to start from.
Starts = dict[Expression, Expression]


class Predictor:
    """Lists the `rows` that compute the predictions `by_tile` and `by_chunk`. The last of them are in nest 0."""

    def __init__(self, chunks: Chunks, prediction: Prediction, group: int) -> None:
        self.chunks, self.layers, self.delayed, self.group = chunks, prediction.layers, prediction.delayed, group
        self.rows: list[Row] = []
        self.nests = count(1)
        self.by_tile: Starts = {}
        self.tile_starts: dict[Layer, Values] = {}
        if chunks.tiles == ONE:
            self.by_tile = {one.value: constant(0, one.value.dtype) for one in chunks.recurrence.variables}
            self.tile_starts = {layer: _initial(layer) for layer in self.layers}
        else:
            for layer in self.layers:
                self._predict_tiles(layer)
        tile = chunks.tile_axis(0)
        self.by_chunk = self._predict_chunks(tile, self.layers)
        if self.delayed:
            self.by_chunk |= self._note_delayed((tile, chunks.chunk_axis(next(self.nests))), CHUNK)

    def _predict_tiles(self, layer: Layer) -> None:
        chunks, name, entries = self.chunks, _name(layer), len(layer.identity)
        tile, block, own_tile = chunks.tile_axis(next(self.nests)), once(next(self.nests)), GROUP * self.group + MEMBER
        groups = (chunks.tiles - 1) // self.group + 1
        group = Axis("group", next(self.nests), GROUP, groups, chunks.has_tile(GROUP * self.group))
        member = Axis("member", 0, MEMBER, index(self.group), chunks.has_tile(own_tile), chunks.times.step)

        # Neighbouring groups go to neighbouring threads, so their summaries lie side by side.
        axes = (member, *entry_axis(entries, 0), group)
        of_members = Numbers(chunks.temporary(f"{name}_tiles", layer.dtype, axes), entries)
        of_tiles = of_members.at({MEMBER: TILE % self.group, GROUP: TILE // self.group})
        known = self._predict_chunks(tile, self.layers[: self.layers.index(layer)])
        of_chunks = self._sum_up_chunks(tile, layer, known)
        self._compose((tile,), self._in_order(chunks.chunk_axis(0)), layer, of_chunks.entries, of_tiles)
        if self.delayed and layer is self.layers[0]:
            self.by_tile |= self._note_delayed((tile,), index(chunks.ends(chunks.count)[0]))

        of_groups = chunks.numbers(f"{name}_groups", layer.dtype, (group,), entries)
        self._compose((block, group), member, layer, of_members.entries, of_groups)
        group_starts = chunks.numbers(f"{name}_group_starts", layer.dtype, (group,), len(layer.variables))
        self._scan((block,), self._in_order(group), layer, of_groups, _initial(layer), group_starts)
        starts = chunks.numbers(f"{name}_tile_starts", layer.dtype, (tile,), len(layer.variables))
        group = replace(group, nest=next(self.nests))
        self._scan((block, group), member, layer, of_members, group_starts.entries, starts.at({TILE: own_tile}))
        self.tile_starts[layer] = starts.entries
        self.by_tile |= _as_variables(layer, starts.entries)

    def _predict_chunks(self, tile: Axis, layers: Sequence[Layer]) -> Starts:
        """Those of one tile, whose own start has been predicted."""
        known: Starts = {}
        for layer in layers:
            summaries = self._sum_up_chunks(tile, layer, known)
            chunk = self._in_order(self.chunks.chunk_axis(0))
            starts = self.chunks.numbers(f"{_name(layer)}_starts", layer.dtype, (tile, chunk), len(layer.variables))
            self._scan((tile,), chunk, layer, summaries, self.tile_starts[layer], starts)
            known |= _as_variables(layer, starts.entries)
        return known

    def _sum_up_chunks(self, tile: Axis, layer: Layer, known: Starts) -> Numbers:
        """The variables of earlier layers run along, from their `known` starts."""
        chunks = self.chunks
        each, term, now = (tile, chunks.chunk_axis(next(self.nests))), chunks.term_axis(0), {TIME: chunks.time()}
        earlier = [one for other in self.layers for one in other.variables if one.value in known]
        held = {one.value: chunks.temporary(f"{one.initial.array}_ahead", one.value.dtype, each) for one in earlier}
        for one in earlier:
            self.rows.append(Row("start", each, Assign(held[one.value], known[one.value])))

        following = {one: chunks.temporary(f"{one.initial.array}_ahead_next", one.value.dtype, each) for one in earlier}
        onward = [
            Row("next", (*each, term), Assign(x, with_parts(one.next, held, now))) for one, x in following.items()
        ]
        onward += [Row("advance", (*each, term), Assign(held[one.value], x)) for one, x in following.items()]

        summaries = chunks.numbers(f"{_name(layer)}_chunks", layer.dtype, each, len(layer.step))
        self._compose(each, term, layer, [with_parts(entry, held, now) for entry in layer.step], summaries, onward)
        return summaries

    def _compose(
        self, around: Axes, along: Axis, layer: Layer, step: Values, result: Numbers, onward: Sequence[Row] = ()
    ) -> None:
        """Store in `result` the summary of all the steps `along` an axis. The `onward` rows come last in each."""
        total = self.chunks.numbers(f"{_name(layer)}_summary", layer.dtype, around, len(step))
        self._assign("start", around, total, layer.identity)
        self._advance((*around, along), total, layer.composed(total.entries, step))
        self.rows += onward
        self._assign("store", around, result, [total.element])

    def _scan(
        self, around: Axes, along: Axis, layer: Layer, summaries: Numbers, first: Values, starts: Numbers
    ) -> None:
        """Note in `starts` the values ahead of each of the `summaries`."""
        values = self.chunks.numbers(f"{_name(layer)}_value", layer.dtype, around, len(first))
        self._assign("start", around, values, first)
        self._assign("note", (*around, along), starts, [values.element])
        self._advance((*around, along), values, layer.applied(summaries.entries, values.entries))

    def _note_delayed(self, axes: Axes, chunk: Index) -> Starts:
        now = {TIME: self.chunks.time(chunk=chunk, term=self.chunks.ends(self.chunks.size)[0])}
        found: Starts = {}
        for one in (one for one in self.chunks.recurrence.variables if one.value in self.delayed):
            found[one.value] = element = self.chunks.temporary(f"{one.initial.array}_starts", one.value.dtype, axes)
            self.rows.append(Row("note", axes, Assign(element, substitute(self.delayed[one.value], now))))
        return found

    def _advance(self, axes: Axes, held: Numbers, values: Values) -> None:
        """Assign all `values` at once. They go by way of a temporary if one reads an entry that is assigned before."""
        entries = held.entries
        if any(read in entries[:n] for n, value in enumerate(values) for read in loads_of(value)):
            following = self.chunks.numbers(f"{held.element.array}_next", held.element.dtype, axes[:-1], held.size)
            self._assign("next", axes, following, values)
            values = [following.element]
        self._assign("advance", axes, held, values)

    def _assign(self, purpose: str, axes: Axes, target: Numbers, values: Values) -> None:
        self.rows.append(target.assigned(purpose, axes, values, next(self.nests)))

    def _in_order(self, axis: Axis) -> Axis:
        """A serial loop over the same values, in the direction of the recurrence."""
        return replace(axis, role="fold", nest=next(self.nests), step=self.chunks.times.step)


def _initial(layer: Layer) -> Values:
    return [converted(one.initial, layer.dtype) for one in layer.variables]


def _name(layer: Layer) -> str:
    return layer.variables[0].initial.array


def _as_variables(layer: Layer, values: Iterable[Expression]) -> Mapping[Expression, Expression]:
    return {one.value: converted(value, one.value.dtype) for one, value in zip(layer.variables, values, strict=True)}
