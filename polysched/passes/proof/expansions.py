"""The check of `Expanded`: the new program is the old one with the passes of an `Expansion` in a loop's place."""

from collections.abc import Callable, Sequence
from itertools import pairwise, takewhile

from polysched.analysis.chains.picks import picks
from polysched.analysis.chains.tiles import OnePass, one_pass
from polysched.analysis.compactions import compacted
from polysched.analysis.expansions import Expansion, Line
from polysched.analysis.scatters.depth_tests import located
from polysched.analysis.scatters.elections import elections
from polysched.analysis.scatters.fixed_point import fixed_point_sums
from polysched.analysis.scatters.sieves import sieved
from polysched.analysis.symmetry import mirrored
from polysched.errors import InternalError
from polysched.model.index import index
from polysched.model.rewrite import Expanded
from polysched.model.state import State
from polysched.model.tree import Place, shared_loops
from polysched.passes.proof.repairs import check_repairs
from polysched.passes.proof.window import Window
from polysched.polyhedra.sets import IN, SET

_EXPANSIONS: dict[str, Callable[..., Expansion]] = {
    "compact": compacted,
    "elect": elections,
    "fixed_point": fixed_point_sums,
    "fuse_folds": one_pass,
    "locate": located,
    "mirror": mirrored,
    "pick": picks,
    "sieve": sieved,
}


def check_expansion(before: State, after: State, window: Window, assumed: Expanded) -> None:
    """Asking for the expansion anew also checks that the loop is one that it applies to."""
    top = before.loop(assumed.loop)
    expansion = _EXPANSIONS[assumed.step](before, top, *assumed.options)
    if isinstance(expansion, OnePass):
        check_repairs(expansion.summary)
    lines = [(nest, line) for nest, (_, some) in enumerate(expansion.nests) for line in some]
    old = [place for node in expansion.replaced for place in before.places_under(node)]
    start = before.places.index(old[0])
    new = after.places[start : start + len(lines)]

    others = [place.leaf for place in before.places if place not in old]
    own = {place.leaf.statement for place in new}
    kept = (name for name in window.new.statements if name not in own)
    is_local = others == [place.leaf for place in after.places if place not in new] and len(own) == len(lines)
    is_local = is_local and all(
        x in window.unmoved and window.new.statements[x] is window.old.statements[x] for x in kept
    )
    if not is_local or after.arrays != expansion.all_arrays or after.sizes != expansion.sizes:
        raise InternalError(f"the passes of {assumed.step} are not all that has taken the place of {top.name}")

    outer = [loop.name for loop in expansion.outer]
    for (_, line), place in zip(lines, new, strict=True):
        if [loop.name for loop in place.loops[: len(outer)]] != outer or not _is_line(after, place, line):
            raise InternalError(f"{place.leaf.statement} is not the line {line.purpose!r} of {assumed.step}")
    for ((nest, line), first), ((next_nest, following), second) in pairwise(zip(lines, new, strict=True)):
        shared = _common_start(line.levels, following.levels) if nest == next_nest else len(outer)
        if len(shared_loops(first, second)) != shared:
            raise InternalError(f"{first.leaf.statement} and {second.leaf.statement} share the wrong loops")


def _is_line(state: State, place: Place, line: Line) -> bool:
    """Whether the leaf has the line's body and its points, in their order."""
    statement, points = state.statements[place.leaf.statement], line.points
    if not len(statement.iterators) == len(place.loops) == points.dim(SET):
        return False
    at_level = dict(zip(line.levels, place.loops, strict=True))
    loops = [at_level[loop] for loop in line.loops] + [at_level[name] for name, _ in line.axes]
    if not place.times(loops).reset_tuple_id(IN).is_equal(points.identity()):
        return False
    return (
        statement.substituted(dict(zip(statement.iterators, map(index, line.variables), strict=True))).body == line.body
    )


def _common_start(first: Sequence[object], second: Sequence[object]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))
