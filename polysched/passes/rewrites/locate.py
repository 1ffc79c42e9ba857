"""Turn a search for an extreme and its position into two reductions."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from polysched.analysis.searches import as_reductions, search_in
from polysched.analysis.spans import outer_names
from polysched.model.dtypes import DType
from polysched.model.expressions import Element, substitute
from polysched.model.index import index
from polysched.model.rewrite import Rewrite, TwoReductions
from polysched.model.state import State
from polysched.model.tree import Loop, Node, replaced, sequence, statement_names
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.derived import Frame, leaf_of, with_values
from polysched.passes.site import Site
from polysched.passes.step import Step
from polysched.polyhedra.names import fresh


def _offers(at: Site) -> Iterator[Step]:
    yield Step("locate", at.name)


@declare(_offers, makes={"second": "j#2"})
def locate(state: State, loop: str) -> Outcome:
    """Let `loop` find only its extreme, and a second loop the iteration that has it.

        for j                                   for j: term[j] = x[j]; best = max(best, term[j])
          if x[j] > best              ->        for j#2: place = min(place, j#2 if term[j#2] == best)
            best, at = x[j], j                  at = place, if best has changed

    Both are reductions. Ties go to the first iteration, or to the last if the comparison allows equality, as before.
    Legal if the loop does nothing else, and what it notes depends on the iteration and not on data.

    Python's `max(x[j], best)` of floats starts anew after each NaN. There the first loop finds the last NaN, and the
    second the extreme of what follows it.
    """
    top = state.loop(loop)
    place, second = state.places_under(top)[0], fresh(loop, state.loops)
    once, each = Frame(state, place, place.loops_above(top)), Frame(state, place, [*place.loops_above(top), top])
    scratch = search.scratch if (search := search_in(state, top)) else ()
    arrays = {name: array for name, array in state.arrays.items() if name not in scratch}
    statements = {name: old for name, old in state.statements.items() if name not in statement_names(top)}
    temporaries, values = {}, {}

    def temporary(searched: str, purpose: str, dtype: DType) -> Element:
        frame = each if purpose == "terms" else once
        array = frame.array(fresh(f"{searched}_{purpose}", arrays, "_"), dtype)
        in_loops = dict(zip(frame.iterators, map(index, outer_names(frame.loops)), strict=True))
        arrays[array.name], element = array, substitute(frame.element(array), in_loops)
        assert isinstance(element, Element)
        temporaries[purpose] = element
        return element

    nodes: list[Node] = []
    for which, assignments in groupby(as_reductions(state, top, temporary), lambda assignment: assignment.loop):
        frame, leaves = once if which is None else each, []
        own = dict(zip(outer_names(frame.loops), map(index, frame.iterators), strict=True))
        for purpose, _, body in assignments:
            name = fresh(f"{place.leaf.statement}_{purpose}", {*statements, *state.statements}, "_")
            statements[name] = frame.statement(name, body).substituted(own)
            values[name] = frame.values(statements[name])
            values[name][second] = values[name].get(loop, [])
            leaves.append(leaf_of(statements[name]))
        if which is None:
            nodes += leaves
        else:
            nodes.append(Loop(second, top.dims, sequence(leaves)) if which else replace(top, child=sequence(leaves)))
    tree = with_values(replaced(state.tree, top, sequence(nodes)), values)
    rewrite = Rewrite(assumes=[TwoReductions(loop, temporaries)])
    return Outcome(state.rewritten(rewrite, arrays=arrays, statements=statements, tree=tree), {"second": [second]})
