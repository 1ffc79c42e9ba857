"""Fold the terms of a reduction from the last to the first."""

from dataclasses import replace

from polysched.analysis.folds import update_of
from polysched.errors import IllegalSchedule
from polysched.model.rewrite import Associative
from polysched.model.state import State
from polysched.model.tree import Leaf, replaced
from polysched.passes.declaration import declare
from polysched.passes.rewrites.shared.builder import Builder


@declare()
def reverse_reduction(state: State, loop: str) -> State:
    """Run `loop`, which only folds terms, backwards, and let that be the order which later steps keep.

        for k in range(i + 1, N)        ->      for k in reversed(range(i + 1, N))
          t[i] += u[i, k] * x[k]                  t[i] += u[i, k] * x[k]

    A back substitution can then take each term as soon as it exists. Legal if the loop is serial, and holds one
    statement whose terms may come in any order, though a floating-point sum then rounds differently.
    """
    old = state.loop(loop)
    update = update_of(state.statements[old.child.statement].body) if isinstance(old.child, Leaf) else None
    if update is None or not old.is_serial or state.places_under(old)[0].is_marked:
        raise IllegalSchedule(f"needs a serial loop with no mark, around one statement that folds terms, unlike {loop}")
    if update.operator.overflows or update.operator.compares:
        raise IllegalSchedule(f"could change more than the last bits of {update.target.array}")
    (leaf,) = old.contents.leaves
    builder = Builder(state)
    builder.stands_for(leaf, state.statements[leaf.statement])
    dims = tuple({leaf.statement: dim[leaf.statement].neg()} for dim in old.dims)
    tree = replaced(state.tree, old, replace(old, dims=dims))
    return builder.finish(tree, assumes=[Associative(update.operator.name, [leaf.statement])])
