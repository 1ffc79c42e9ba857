"""Round a product whose factors are out of order only once it has them all.

    mark Reduce(p)                          for j: p_wide[j] = scaled(p[j])
      for i, backwards          ->          for i, backwards
        for j: p[j] *= x[i, j]                for j: p_wide[j] *= x[i, j]
                                            for j: p[j] = float32(p_wide[j])

See `passes/accuracy/free_products.py`. Threads that share a whole product keep it wide by themselves, in `combine.py`.
"""

from dataclasses import replace

from polysched.analysis.accumulation import folds_under, target_variables
from polysched.analysis.folds import Update, update_of
from polysched.analysis.liveness import users
from polysched.analysis.spans import outer_names
from polysched.lower.gpu.thread_mapping import is_spread
from polysched.model.dtypes import SCALED
from polysched.model.marks import Reduce
from polysched.model.rewrite import AnySizes, Wider
from polysched.model.state import State
from polysched.model.tree import Loop, Mark, Node, Place, children, replaced, sequence
from polysched.passes.edits import with_marks_on
from polysched.passes.rewrites.shared.builder import Builder, Iterations
from polysched.passes.verify import proved
from polysched.polyhedra.context import budget


def widen_free_products(state: State) -> State:
    """The state with a wide copy of each array that such a product goes to."""
    updates = (update_of(statement.body) for statement in state.statements.values())
    free = (update.target for update in updates if update and update.is_out_of_order)
    for array in dict.fromkeys(target.array for target in free if target.dtype != SCALED):
        with budget(f"widening the product in {array}"):
            runs = _runs(state, array)
            if not all(len(run) == 1 and isinstance(run[0], Mark) and is_spread(run[0]) for run in runs):
                state = proved(_widened(state, array, runs))
    return state


def _runs(state: State, array: str) -> list[list[Node]]:
    """The subtrees that take the factors. Siblings are in one list if nothing between them uses the array."""
    runs: list[list[Node]] = []
    last_parent, last_position = None, 0
    for place in state.places:
        update = update_of(state.statements[place.leaf.statement].body)
        if not update or not update.is_out_of_order or update.target.array != array:
            continue
        way = [*(node for node, _ in place.path), place.leaf]
        depth = next(n for n, node in enumerate(way) if node is place.leaf or _is_top(state, node, place, update))
        if runs and runs[-1][-1] is way[depth]:
            continue
        parent, position = place.path[depth - 1] if depth else (None, 0)
        is_sibling = parent is not None and parent is last_parent
        between = children(parent)[last_position + 1 : position] if parent and is_sibling else ()
        if not is_sibling or any(user.is_under(node) for user in users(state, array) for node in between):
            runs.append([])
        runs[-1].append(way[depth])
        last_parent, last_position = parent, position
    return runs


def _is_top(state: State, node: Node, place: Place, update: Update) -> bool:
    """Whether it is the product's mark or one of its loops, and uses the array for free products alone."""
    if isinstance(node, Loop):
        is_own = target_variables(state, place, update).isdisjoint(outer_names([node]))
    else:
        is_own = isinstance(node, Mark) and node.label == Reduce(update.target.array)
    found = folds_under(state, node, update.target.array) if is_own else {}
    return bool(found) and all(other.is_out_of_order for other in found.values())


def _widened(state: State, array: str, runs: list[list[Node]]) -> State:
    builder, tree = Builder(state), state.tree
    wide = builder.array_like(f"{array}_wide", replace(state.arrays[array], dtype=SCALED)).name
    for run in runs:
        copies = [_redirect(builder, top, place, array, wide) for top in run for place in state.places_under(top)]
        loads, stores = zip(*filter(None, copies), strict=True)
        for top in run:
            before, after = (loads if top is run[0] else ()), (stores if top is run[-1] else ())
            tree = replaced(tree, top, sequence([*before, with_marks_on(top, {array: wide}), *after]))
    return builder.finish(tree, assumes=[Wider(state.arrays[array].dtype, [wide]), AnySizes()])


def _redirect(builder: Builder, top: Node, place: Place, array: str, wide: str) -> tuple[Node, Node] | None:
    """Send a factor to the `wide` copy of `array`. Returns the nests that load its elements and store them."""
    update = update_of(builder.state.statements[place.leaf.statement].body)
    if update is None or update.target.array != array:
        return None
    held = replace(update.target, dtype=SCALED, array=wide)
    builder.change(place.leaf.statement, body=update.operator.into(held, update.term))
    moving, inside = target_variables(builder.state, place, update), top.contents.nodes
    outer = [loop for loop in place.loops if loop not in inside]
    kept = [loop for loop in place.loops if loop in inside and not moving.isdisjoint(outer_names([loop]))]
    elements = Iterations(builder, place, [*outer, *kept])
    load, store = elements.load_and_store(elements.moved(update.target), elements.moved(held))
    return builder.nest_like(kept, load), builder.nest_like(kept, store)
