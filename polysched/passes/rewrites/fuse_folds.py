"""Run a chain of folds in one pass over their columns, although each needs the results of those before it."""

from polysched.analysis.accumulation import marked
from polysched.analysis.chains.reading import Chain
from polysched.analysis.chains.tiles import one_pass
from polysched.analysis.folds import update_of
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.index import ZERO
from polysched.model.marks import Reduce
from polysched.model.rewrite import Expanded
from polysched.model.state import State
from polysched.model.tree import Loop, Mark, Node, Place, nest, sequence, statement_names
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import around_gathered, names_outside, swapped, with_unique_names
from polysched.passes.rewrites.shared.expansions import expanded
from polysched.passes.site import Offers, Site
from polysched.polyhedra.names import fresh


def _offers(at: Site) -> Offers:
    """The folds in the loop, with those of the next one or two."""
    position = at.siblings.index(at.loop)
    names = [name for loop in at.siblings[position : position + at.pick(2, 1, 3)] for name in statement_names(loop)]
    if folds := [name for name in names if update_of(at.state.statements[name].body)]:
        yield at.offer(*folds, size=at.factor(64), chunk=at.pick(None, 1, 2))


@declare(_offers, makes={"row": "row", "chunk": "chunk", "tile": "tile", "join": "row#2", "look": "row#3"})
def fuse_folds(state: State, *statements: str, size: int, chunk: int | None = None, rows: int = 1) -> Outcome:
    """Run the folds `statements` in one pass, `size` columns at a time, and repair sums when what they need moves.

        for j: m = maximum(m, x[j])             for tile
        for j: l += exp(x[j] - m)       ->        old = m;  for column: m = maximum(m, x[column])
                                                  l *= exp(old - m);  for column: l += exp(x[column] - m)

    A statement that makes a temporary for each row and column, as a product makes scores, may be named too, and then
    makes a tile of it at a time. Each `chunk` of so many tiles has totals of its own, which a second nest joins. Tiles
    that a mask leaves idle for a whole group of `rows` rows are left out. Legal if each fold has one loop over the same
    columns, and reads earlier results only through exponentials, ratios, differences or a test for being the extreme.
    """
    names = arguments.names(statements, "the statements")
    if unknown := [name for name in names if name not in state.statements]:
        raise ArgumentError(f"there is no statement {unknown[0]!r}")
    tiles = None if chunk is None else arguments.whole(chunk, "chunk", 1)
    options = names, arguments.whole(size, "size", 1), tiles, arguments.whole(rows, "rows", 1)
    state, top = _gathered(state, Chain(state, names))
    expansion = one_pass(state, state.loop(top), *options)
    outcome = expanded(expansion, Expanded("fuse_folds", top, options))

    # Each line of the pass has the same first loops: the rows, any chunks, and for most the tiles.
    after, new = outcome.state, [x for x in outcome.state.places if x.leaf.statement not in state.statements]
    roles = [role for role, lines in expansion.nests for _ in lines]
    lines = [line for _, some in expansion.nests for line in some]
    made: dict[str, dict[str, None]] = {role: {} for role in ("row", "chunk", "tile", "join", "look")}
    for role, line, place in zip(roles, lines, new, strict=True):
        for (axis, _), loop in zip(line.axes, place.loops[len(expansion.outer) :], strict=True):
            kind = axis.lstrip("@").rstrip("0123456789")
            if role == "look" or (role == "join" and kind == "row"):
                made[role][loop.name] = None
            elif role == "pass" and kind in made:
                made[kind][loop.name] = None
    return Outcome(after, {role: list(loops) for role, loops in made.items()})


def _own_nest(state: State, place: Place, depth: int) -> Node:
    """A fold keeps its mark, under which its terms may have been reordered."""
    own, target = place.loops[depth:], state.statements[place.leaf.statement].accesses[-1].array
    return marked([target] if own and Reduce(target) in place.labels(Reduce) else [], nest(own, place.leaf))


def _gathered(state: State, chain: Chain) -> tuple[State, str]:
    """The statements one after another, each in a nest of its own, under a new loop of one iteration."""
    places = sorted((member.place for member in chain.members), key=state.places.index)
    top = chain.outer[-1].child if chain.outer else state.tree
    for place in places:
        inside = (node for node, _ in place.path if node in top.contents.nodes)
        if any(isinstance(node, Mark) and not isinstance(node.label, Reduce) for node in inside):
            raise IllegalSchedule(f"cannot take {place.leaf.statement} out of a mark", detail="Stage afterwards.")
    before, after = around_gathered(state, top, {place.leaf for place in places})
    taken = names_outside(state, top).union(*(node.contents.loops for node in (*before, *after)))
    nests = with_unique_names([_own_nest(state, place, len(chain.outer)) for place in places], taken)
    zeros = {place.leaf.statement: state.statements[place.leaf.statement].function(ZERO) for place in places}
    once = Loop(fresh("chain", state.loops), (zeros,), sequence(nests))
    return swapped(state, top, sequence([*before, once, *after])), once.name
