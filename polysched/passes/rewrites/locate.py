"""Turn a search for an extreme and its position into two reductions."""

from dataclasses import replace
from itertools import groupby

from polysched.analysis.scatters.depth_tests import located
from polysched.analysis.scatters.writes import indexed_arrays
from polysched.analysis.searches import as_reductions, search_in
from polysched.analysis.spans import outer_names
from polysched.model.dtypes import DType
from polysched.model.expressions import Element, substitute
from polysched.model.index import index
from polysched.model.rewrite import Expanded, TwoReductions
from polysched.model.state import State
from polysched.model.statements import substituted
from polysched.model.tree import Loop, Node, replaced, sequence, statement_names
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.builder import Builder, Iterations
from polysched.passes.rewrites.shared.expansions import expanded


@declare(makes={"second": "j#2", "clear": "y.0", "search": "k#2", "vote": "k#3", "write": "k#4"})
def locate(state: State, loop: str) -> Outcome:
    """Let `loop` find only its extreme, and a second loop the iteration that has it.

        for j                                   for j: term[j] = x[j]; best = max(best, term[j])
          if x[j] > best              ->        for j#2: place = min(place, j#2 if term[j#2] == best)
            best, at = x[j], j                  at = place, if best has changed

    Both are reductions. Ties go to the first iteration, or to the last if the comparison allows equality, as before.
    Legal if the loop does nothing else, and what it notes depends on the iteration and not on data, or is stored in
    the row that the extreme has through an index.

    Python's `max(x[j], best)` of floats starts anew after each NaN. There the first loop finds the last NaN, and the
    second the extreme of what follows it.

    A search through an index, as in a z-buffer, becomes a `search`, a `vote` and a `write`, which `atomic` accepts.
    """
    top = state.loop(loop)
    if indexed_arrays(state, top):
        return expanded(located(state, top), Expanded("locate", loop, ()))
    builder, place = Builder(state), state.places_under(top)[0]
    outer, second = place.loops_above(top), builder.loop_name(loop)
    once, each = Iterations(builder, place, outer), Iterations(builder, place, [*outer, top])
    for name in search.scratch if (search := search_in(state, top)) else ():
        del builder.arrays[name]
    temporaries = {}

    def temporary(searched: str, purpose: str, dtype: DType) -> Element:
        iterations = each if purpose == "terms" else once
        element = iterations.element(iterations.array(f"{searched}_{purpose}", dtype))
        in_loops = dict(zip(iterations.iterators, map(index, outer_names(iterations.loops)), strict=True))
        temporaries[purpose] = substitute(element, in_loops)
        return temporaries[purpose]

    nodes: list[Node] = []
    for which, assignments in groupby(as_reductions(state, top, temporary), lambda assignment: assignment.loop):
        at = once if which is None else each
        part = sequence(at.statement(purpose, substituted(body, at.renaming)) for purpose, _, body in assignments)
        if which is not None:
            part = Loop(second, builder.dims(top, part), part) if which else replace(top, child=part)
        nodes.append(part)
    for name in statement_names(top):
        del builder.statements[name]
    after = builder.finish(replaced(state.tree, top, sequence(nodes)), assumes=[TwoReductions(loop, temporaries)])
    return Outcome(after, {"second": [second]})
