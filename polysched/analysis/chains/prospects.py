"""Find the folds that may be a chain, from the variables that their accesses move with. This needs no dependences.

A fold reads another's result, perhaps through elementwise temporaries. If that read stays the same along the fold's
columns, and both have as many, the two belong together. If it moves with the columns and the rows, and the other fold
is a contraction, that is a table, and all the folds that read it belong together. `reading.py` has the last word.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod

from polysched.analysis.contractions import loops_of
from polysched.analysis.folds import update_of
from polysched.analysis.spans import loop_spans
from polysched.model.expressions import loads_of, variables_of
from polysched.model.index import ONE, Index, index, product
from polysched.model.state import State, memoized
from polysched.model.statements import Assign
from polysched.model.tree import Place
from polysched.process.libraries import nx

_LONG = 1 << 16


@dataclass(frozen=True)
class Fold:
    """A statement, the loops of several iterations that its target is `kept` along, and the innermost `summed` ones."""

    statement: str
    kept: tuple[str, ...]
    summed: tuple[str, ...]


@dataclass(frozen=True)
class Path:
    """A fold reads the result of a `source` through some temporaries, at an element that moves with its `loops`."""

    source: Fold
    through: frozenset[str]
    loops: frozenset[str]


@dataclass(frozen=True)
class Prospect:
    """Some `folds` and `tables` in the program's order, and each fold's paths to the others."""

    folds: tuple[Fold, ...]
    tables: tuple[Fold, ...]
    paths: Mapping[Fold, list[Path]] = field(compare=False)

    @property
    def statements(self) -> list[str]:
        return [one.statement for one in (*self.tables, *self.folds)]

    @property
    def between(self) -> set[str]:
        """The temporaries that have to be inlined."""
        paths = (path for fold in self.folds for path in self.paths[fold])
        return {name for path in paths if path.source in (*self.folds, *self.tables) for name in path.through}


@memoized
def folds_in(state: State) -> dict[str, Fold]:
    return {place.leaf.statement: fold for place in state.places if (fold := _fold_at(state, place))}


def whole_table(state: State, fold: Fold) -> bool:
    """Whether a fold goes over the rows of a table as well as its columns."""
    if len(fold.summed) != 2:
        return False
    by_rows = Fold(fold.statement, (*fold.kept, fold.summed[0]), fold.summed[1:])
    return any(_is_table(state, by_rows, path) for path in _paths(state, fold, folds_in(state)))


@memoized
def prospects(state: State) -> list[Prospect]:
    """One statement may be a table in one of them and a fold in another. Those with the largest tables come first."""
    folds = folds_in(state)
    if len(folds) < 2:
        return []
    order = list(folds.values())
    paths = {fold: list(_paths(state, fold, folds)) for fold in order}
    graph: nx.Graph[tuple[str, Fold]] = nx.Graph()
    for fold in order:
        columns = _extent(state, fold.summed)
        tables = [path for path in paths[fold] if _is_table(state, fold, path)]
        largest = max(tables, key=lambda path: _size(state, path.source.kept), default=None)
        for path in paths[fold]:
            if largest and path in tables and path.loops == largest.loops:
                graph.add_edge(("fold", fold), ("table", path.source))
            elif path.loops.isdisjoint(fold.summed) and _extent(state, path.source.summed) == columns:
                graph.add_edge(("fold", fold), ("fold", path.source))

    found = []
    for members in nx.connected_components(graph):
        own, tables_ = (tuple(fold for fold in order if (role, fold) in members) for role in ("fold", "table"))
        found.append(Prospect(own, tuple(table for table in tables_ if table not in own), paths))
    return sorted(found, key=lambda one: -max((_size(state, table.kept) for table in one.tables), default=0))


def _fold_at(state: State, place: Place) -> Fold | None:
    name = place.leaf.statement
    update = update_of(state.statements[name].body)
    if update is None or len(state.leaves[name]) > 1 or not all(loop.is_serial for loop in place.loops):
        return None
    moving = loops_of(state, place, update.target)
    loops = [loop.name for loop in place.loops if _extent(state, (loop.name,)) != ONE]
    last_kept = max((n for n, loop in enumerate(loops) if loop in moving), default=-1)
    summed = loops[last_kept + 1 :] or [loop for loop in loops if loop not in moving][-1:]
    return Fold(name, tuple(loop for loop in loops if loop in moving), tuple(summed)) if summed else None


def _paths(state: State, fold: Fold, folds: Mapping[str, Fold]) -> Iterator[Path]:
    """Follow the fold's loads back through elementwise temporaries. A subscript is known by the loops that move it."""
    (place,), statement = state.places_of(fold.statement), state.statements[fold.statement]
    assert isinstance(statement.body, Assign)
    own = {*fold.kept, *fold.summed}

    def reads(value: Assign, moving: Mapping[str, frozenset[str]]) -> Iterator[tuple[str, tuple[frozenset[str], ...]]]:
        for load in (load for load in loads_of(value.value) if load.array != value.target.array):
            axes = (x.variables if isinstance(x, Index) else variables_of(x) for x in load.subscripts)
            yield load.array, tuple(frozenset().union(*(moving.get(name, ()) for name in names)) for names in axes)

    moving = {name: loops_of(state, place, index(name)) & own for name in statement.iterators}
    graph: nx.DiGraph[tuple[str, tuple[frozenset[str], ...]]] = nx.DiGraph()
    stack, sources = list(reads(statement.body, moving)), {}
    graph.add_nodes_from(stack)
    while stack:
        array, axes = read = stack.pop()
        writers = [writer for writer, _ in state.writes.get(array, ())]
        if len(writers) <= 2 and (found := [folds[writer.name] for writer in writers if writer.name in folds]):
            sources[read] = found[0]
        elif len(writers) == 1 and isinstance(body := writers[0].body, Assign) and not body.target.children:
            moving = {name: loops for at, loops in zip(body.target.indices, axes, strict=True) for name in at.variables}
            inner = list(reads(body, moving))
            stack += [one for one in inner if one not in graph]
            graph.add_edges_from((read, one) for one in inner)
    for read, source in sources.items():
        if source != fold:
            yield Path(source, frozenset(array for array, _ in nx.ancestors(graph, read)), frozenset().union(*read[1]))


def _is_table(state: State, fold: Fold, path: Path) -> bool:
    """Whether the source has a value for each row and column of the fold, and none of its own operands has."""
    source = path.source
    if not path.loops > set(fold.summed) or len(path.loops) != len(source.kept):
        return False
    (place,), body = state.places_of(source.statement), state.statements[source.statement].body
    assert isinstance(body, Assign)
    operands = [loops_of(state, place, load) for load in loads_of(body.value) if load is not body.target]
    is_temporary = state.arrays[body.target.array].role == "temporary"
    return is_temporary and not any(loops >= set(source.kept) for loops in operands)


def _extent(state: State, loops: tuple[str, ...]) -> Index:
    extents = (span.extent for name in loops for span in loop_spans(state, state.loop(name)))
    return state.sizes.expand(product(extents))


def _size(state: State, loops: tuple[str, ...]) -> int:
    """For comparing tables. A symbolic extent counts as long."""
    extents = (_extent(state, (name,)) for name in loops)
    return prod(extent.constant if extent.is_constant else _LONG for extent in extents)
