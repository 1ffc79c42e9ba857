"""Round a product whose factors are out of order only once it has them all.

    mark Reduce(p)                          for j: p_wide[j] = scaled(p[j])
      for i, backwards          ->          for i, backwards
        for j: p[j] *= x[i, j]                for j: p_wide[j] *= x[i, j]
                                            for j: p[j] = float32(p_wide[j])

See `passes/accuracy/free_products.py`. Threads that share a whole product keep it wide by themselves, in `combine.py`.
"""

from dataclasses import replace

import islpy as isl

from polysched.analysis.accumulation import folds_under, target_variables
from polysched.analysis.folds import Update, converted, update_of
from polysched.analysis.spans import outer_names
from polysched.lower.gpu.thread_mapping import is_spread
from polysched.model.arrays import Array
from polysched.model.dtypes import SCALED
from polysched.model.expressions import Element
from polysched.model.marks import Reduce, Stage
from polysched.model.rewrite import AnySizes, Rewrite, Wider
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Mark, Node, Place, children, nest, replaced, sequence, statement_names, transform
from polysched.passes.rewrites.shared.derived import Frame, leaf_of, with_leading, with_values
from polysched.passes.verify import proved
from polysched.polyhedra.context import budget
from polysched.polyhedra.names import fresh


def widen_free_products(state: State) -> State:
    """The state with a wide copy of each array that such a product goes to."""
    updates = (update_of(statement.body) for statement in state.statements.values())
    free = (update.target for update in updates if update and update.is_out_of_order)
    for array in dict.fromkeys(target.array for target in free if target.dtype != SCALED):
        with budget(f"widening the product in {array}"):
            runs = _runs(state, array)
            if not all(len(run) == 1 and isinstance(run[0], Mark) and is_spread(run[0]) for run in runs):
                state = proved(_Widener(state, array).widened(runs))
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
        if parent is not None and parent is last_parent:
            between = (
                name for node in children(parent)[last_position + 1 : position] for name in statement_names(node)
            )
            joins = all(access.array != array for name in between for access in state.statements[name].accesses)
        else:
            joins = False
        if not joins:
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


class _Widener:
    def __init__(self, state: State, array: str) -> None:
        self.state, self.array = state, array
        name = fresh(f"{array}_wide", state.arrays, "_")
        self.wide: Array = replace(with_leading(state, state.arrays[array], name), dtype=SCALED)
        self.statements, self.loops = dict(state.statements), set(state.loops)
        self.values: dict[str, dict[str, list[isl.PwAff]]] = {}

    def widened(self, runs: list[list[Node]]) -> State:
        tree = self.state.tree
        for run in runs:
            copies = [self._redirect(top, place) for top in run for place in self.state.places_under(top)]
            loads, stores = zip(*filter(None, copies), strict=True)
            for top in run:
                before, after = (loads if top is run[0] else ()), (stores if top is run[-1] else ())
                tree = replaced(tree, top, sequence([*before, transform(top, self._renamed), *after]))
        arrays = {**self.state.arrays, self.wide.name: self.wide}
        rewrite = Rewrite(assumes=[Wider(self.state.arrays[self.array].dtype, [self.wide.name]), AnySizes()])
        return self.state.rewritten(
            rewrite, arrays=arrays, statements=self.statements, tree=with_values(tree, self.values)
        )

    def _redirect(self, top: Node, place: Place) -> tuple[Node, Node] | None:
        """Send a factor to the copy. Returns the nests that load its elements and store them."""
        old = self.state.statements[place.leaf.statement]
        if (update := update_of(old.body)) is None or update.target.array != self.array:
            return None
        self.statements[old.name] = replace(old, body=update.operator.into(self._held(update.target), update.term))
        moving, inside = target_variables(self.state, place, update), top.contents.nodes
        kept = [loop for loop in place.loops if loop in inside and not moving.isdisjoint(outer_names([loop]))]
        frame = Frame(self.state, place, [*(loop for loop in place.loops if loop not in inside), *kept])
        home = frame.moved(update.target)
        assert isinstance(home, Element)
        load = self._nest(frame, kept, "load", Assign(self._held(home), converted(home, SCALED)))
        return load, self._nest(frame, kept, "store", Assign(home, converted(self._held(home), home.dtype)))

    def _held(self, element: Element) -> Element:
        return replace(element, dtype=SCALED, array=self.wide.name)

    def _nest(self, frame: Frame, models: list[Loop], purpose: str, body: Assign) -> Node:
        """A new statement in serial loops like `models`."""
        name = fresh(f"{frame.place.leaf.statement}_{purpose}", self.statements, "_")
        self.statements[name] = statement = frame.statement(name, body)
        self.values[name] = values = frame.values(statement)
        loops = []
        for model in models:
            self.loops.add(loop := fresh(model.name.partition("#")[0], self.loops))
            loops.append(Loop(loop, model.dims, leaf_of(statement)))
            values[loop] = values[model.name]
        return nest(loops, leaf_of(statement))

    def _renamed(self, node: Node) -> Node:
        if isinstance(node, Mark) and isinstance(node.label, Reduce | Stage) and node.label.array == self.array:
            return Mark(replace(node.label, array=self.wide.name), node.child)
        return node
