"""Cut a recurrence into chunks that do not wait for one another."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from polysched.analysis.recurrences.chunks import Chunks, Row
from polysched.analysis.recurrences.seams import checked_rows
from polysched.analysis.recurrences.summaries import prediction_of
from polysched.analysis.recurrences.transition import recurrence_in
from polysched.errors import IllegalSchedule
from polysched.model.affine import to_set
from polysched.model.dtypes import DType
from polysched.model.index import Index, index
from polysched.model.rewrite import Seams
from polysched.model.state import State
from polysched.model.statements import substituted
from polysched.model.tree import Leaf, Loop, Node, replaced, sequence, statement_names
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.recurrences.predictions import Predictor
from polysched.passes.rewrites.shared.builder import Builder, Iterations
from polysched.passes.site import Offers, Site
from polysched.polyhedra.names import fresh

_ROLES = "tile", "chunk", "term", "fold", "once", "group", "member", "check", "again"


def _offers(at: Site) -> Offers:
    yield at.offer(at.name, at.pick(15, 1, 2, 3), at.pick(64, 1, 2, 4), at.pick(64, 1, 2))


@declare(_offers, makes={role: f"t.{role}" for role in _ROLES})
def split_recurrence(state: State, loop: str, size: int, chunks: int, tiles: int) -> Outcome:
    """Predict the values that `loop` carries into each `size` iterations, so that those can run apart.

        for t                           for t.tile, t.chunk: sum up the chunk as s -> a*s + b
          s = r*s + x[t]        ->      scan the summaries, for the value from which each chunk starts
          y[t] = s                      for t.tile, t.chunk: run the chunk, and check that it ends where the next starts
                                        for t.again, if a check has failed: the old body

    Summaries are folded in tiles of so many `chunks`, and those in groups of so many `tiles`. Integers keep their
    bits, and floats round differently. Legal if the loop carries only a few numbers, in scalars or in the elements
    that it has just written, and each depends on them linearly, or by sums and extremes.
    """
    old = state.loop(loop)
    size, chunks, tiles = (
        arguments.whole(n, name, 1) for n, name in [(size, "size"), (chunks, "chunks"), (tiles, "tiles")]
    )
    places = state.places_under(old)
    if any(place.is_marked for place in places):
        raise IllegalSchedule(f"needs a loop under no mark, unlike {loop}")
    recurrence = recurrence_in(state, old)
    if not (prediction := prediction_of(recurrence)).layers:
        raise IllegalSchedule(f"needs a value that depends on all earlier iterations of {loop}, and there is none")

    builder = Builder(state)
    around = Iterations(builder, places[0], recurrence.outer, places[1:])
    names: dict[str, str] = {}

    def allocate(purpose: str, dtype: DType, shape: Sequence[Index]) -> str:
        names[purpose] = builder.array(purpose, dtype, builder.shape(shape)).name
        return names[purpose]

    cut = Chunks(recurrence, size, chunks, around.spans, allocate)
    predictor = Predictor(cut, prediction, tiles)
    kept = [builder.array_like(f"{x.array}_old", state.arrays[x.array]).name for x in recurrence.overwritten]
    names.clear()
    checked = checked_rows(cut, predictor.by_tile, predictor.by_chunk, kept)

    maker = _TreeMaker(around, loop)
    statements = [(row, maker.statement(row)) for row in (*predictor.rows, *checked)]
    tree = replaced(state.tree, old, maker.tree(statements, 0))
    for name in statement_names(old):
        del builder.statements[name]
    for name in recurrence.scratch:
        del builder.arrays[name]
    seams = Seams(loop, size, chunks, predictor.by_tile, predictor.by_chunk, names, kept)
    return Outcome(builder.finish(tree, assumes=[seams]), maker.made)


class _TreeMaker:
    """Turns rows into statements, inside the loops `around`, and their axes into the loops that are `made`."""

    def __init__(self, around: Iterations, loop: str) -> None:
        self.around, self.builder, self.loop = around, around.builder, loop
        self.made: dict[str, list[str]] = {}

    def statement(self, row: Row) -> Leaf:
        around, renaming = self.around, dict(self.around.renaming)
        own: list[str] = []
        for axis in row.axes:
            counter = str(axis.counter)
            own.append(fresh(f"{self.loop}.{counter[1:]}", {*self.builder.sizes.names, *around.iterators}))
            renaming[counter] = index(own[-1])
        iterators = [*around.iterators, *own]
        points = around.points.flat_product(to_set(index(1), None, own))
        points = points.intersect(to_set(row.domain.substitute(renaming), None, iterators)).coalesce()
        return around.statement(row.purpose, substituted(row.body, renaming), points, own)

    def tree(self, statements: Sequence[tuple[Row, Leaf]], depth: int) -> Node:
        parts: list[Node] = []
        for axes, some in groupby(statements, lambda pair: pair[0].axes[depth : depth + 1]):
            if not axes:
                parts += [leaf for _, leaf in some]
                continue
            name = self.builder.loop_name(f"{self.loop}.{axes[0].role}")
            self.made.setdefault(axes[0].role, []).append(name)
            body, values = self.tree(list(some), depth + 1), {}
            for statement in map(self.builder.statements.__getitem__, statement_names(body)):
                counter = index(statement.iterators[len(self.around.iterators) + depth])
                values[statement.name] = statement.function(counter * axes[0].step)
            parts.append(replace(Loop(name, (values,), body), unroll=axes[0].role == "entry"))
        return sequence(parts)
