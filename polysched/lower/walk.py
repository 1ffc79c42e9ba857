"""Walk isl's AST of some lowered loops into IR."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product

import islpy as isl

from polysched.lower.ir import For, If, Node, leaves
from polysched.lower.lowered import Item, LoweredKernel, SerialLoop, Work, over
from polysched.model.affine import from_ast, from_set
from polysched.model.index import FALSE, TRUE, Index, all_of, at_least, index, negation
from polysched.model.ranges import Ranges
from polysched.polyhedra.context import CONTEXT
from polysched.polyhedra.names import escape
from polysched.polyhedra.sets import balanced, coordinate, one_piece, unite_functions

# Makes the IR of a leaf, from the values of its loops' variables and what is known at that point.
Expand = Callable[[Work | LoweredKernel, Mapping[str, Index], Ranges], Sequence[Node]]
# An item, where it runs, and the loops around it. Of a loop that may end early it is one iteration: isl does not see
# into that, since it would move a statement of the last iteration behind the loop.
_Leaf = tuple[Item, isl.Set, tuple[SerialLoop, ...]]


def walk(
    items: Sequence[Item], context: isl.Set, ranges: Ranges, expand: Expand, outer: Mapping[str, Index]
) -> tuple[Node, ...]:
    """Loops and branches that reach each leaf of `items` where it is to run, given `context`.

    `outer` gives the values of the variables of the loops around `items`.
    """
    walker = _Walker(context, expand, outer)
    schedule, _ = walker.schedule(items, ())
    iterators = isl.IdList.alloc(CONTEXT, 0)
    for depth in range(max(len(loops) for _, _, loops in walker.leaves.values())):
        iterators = iterators.add(isl.Id.read_from_str(CONTEXT, escape(f"@@{depth}")))
    build = isl.AstBuild.from_context(context.align_params(schedule.get_domain().get_space()))
    return walker.nodes(build.set_iterators(iterators).node_from_schedule(schedule), outer, ranges)


class _Walker:
    def __init__(self, context: isl.Set, expand: Expand, outer: Mapping[str, Index]) -> None:
        self.context, self.expand, self.outer = context, expand, outer
        self.leaves: dict[str, _Leaf] = {}
        # Inside a strided loop whose start has cases, isl may drop the condition that the start is on the stride.
        self.unsure_loops = 0

    def schedule(self, items: Sequence[Item], loops: tuple[SerialLoop, ...]) -> tuple[isl.Schedule, list[isl.Space]]:
        """A statement for each leaf, over the variables of its loops, and the space of each.

        Loops are atomic: isl then writes each statement once, and the code does not grow with its cases. It may still
        move a statement that runs in only the first or the last iteration out of the loop.
        """
        parts, spaces = [], []
        for item in items:
            if isinstance(item, SerialLoop):
                around = (*loops, item)
                inner, below = (
                    self._leaf(item, x.where, around) if (x := item.exit) else self.schedule(item.body, around)
                )
                values = unite_functions(coordinate(space, len(loops)) for space in below)
                band = inner.insert_partial_schedule(isl.MultiUnionPwAff.from_union_pw_aff(values)).get_root().child(0)
                parts.append(band.band_member_set_ast_loop_type(0, isl.ast_loop_type.atomic).get_schedule())
                spaces += below
            else:
                part, below = self._leaf(item, item.where, loops)
                parts.append(part)
                spaces += below
        return balanced(parts, isl.Schedule.sequence), spaces

    def _leaf(self, item: Item, where: isl.Set, loops: tuple[SerialLoop, ...]) -> tuple[isl.Schedule, list[isl.Space]]:
        self.leaves[name := f"W{len(self.leaves)}"] = item, where, loops
        domain = over(where, name, [loop.variable for loop in loops])
        return isl.Schedule.from_domain(isl.UnionSet.from_set(domain)), [domain.get_space()]

    def nodes(self, node: isl.AstNode, names: Mapping[str, Index], ranges: Ranges) -> tuple[Node, ...]:
        """`names` gives the values of isl's iterators and of the outer loops."""

        def value(expression: isl.AstExpr) -> Index:
            return ranges.simplify(from_ast(expression).substitute(names))

        match _kind(node):
            case "block":
                return tuple(new for child in _children(node) for new in self.nodes(child, names, ranges))
            case "if_":
                holds = value(node.if_get_cond())
                then = self.nodes(node.if_get_then_node(), names, ranges.assuming(holds))
                otherwise: tuple[Node, ...] = ()
                if node.if_has_else_node():
                    otherwise = self.nodes(node.if_get_else_node(), names, ranges.assuming(negation(holds)))
                return branch(holds, then, otherwise)
            case "for_":
                iterator = from_ast(node.for_get_iterator())
                first = last = value(node.for_get_init())
                if not node.for_is_degenerate():
                    test = node.for_get_cond()
                    strict = isl.ast_expr_op_type(test.get_op_type()) == isl.ast_expr_op_type.lt
                    last = value(test.get_op_arg(1)) - int(strict)
                _, _, loops = self._first_leaf(node)
                loop = loops[int(str(iterator).lstrip("@"))]
                names = {**names, str(iterator): index(loop.variable)}
                inside = ranges.between(loop.variable, first, last)
                step, start = from_ast(node.for_get_inc()).constant, from_ast(node.for_get_init())
                is_unsure = step > 1 and any(call.operator == "select" for call in start.calls())
                self.unsure_loops += is_unsure
                body = self.nodes(node.for_get_body(), names, inside)
                self.unsure_loops -= is_unsure
                plain = For(loop.variable, first, last, step, body)
                return (replace(covering(plain, ranges) or plain, unroll=True) if loop.unroll else plain,)
        call = node.user_get_expr()
        item, where, loops = self._first_leaf(node)
        values = {loop.variable: value(call.get_op_arg(n)) for n, loop in enumerate(loops, 1)}
        values = {**self.outer, **values}
        holds = from_set(where).substitute(values) if self.unsure_loops else TRUE
        if isinstance(item, SerialLoop):
            body = walk(item.body, self.context.intersect(one_piece(where)), ranges, self.expand, values)
        else:
            body = tuple(self.expand(item, values, ranges))
        if loops and leaves(body) and index(variable := loops[-1].variable) not in names.values():
            # isl leaves out a loop of one iteration, but there has to be one to leave.
            body = (For(variable, values[variable], values[variable], 1, body),)
        return branch(holds, body)

    def _first_leaf(self, node: isl.AstNode) -> _Leaf:
        while (kind := _kind(node)) != "user":
            if kind == "block":
                node = _children(node)[0]
            else:
                node = node.for_get_body() if kind == "for_" else node.if_get_then_node()
        return self.leaves[node.user_get_expr().get_op_arg(0).get_id().get_name()]


def _kind(node: isl.AstNode) -> str:
    return isl.ast_node_type(node.get_type()).name


def _children(block: isl.AstNode) -> list[isl.AstNode]:
    children = block.block_get_children()
    return [children.get_at(n) for n in range(len(children))]


def branch(condition: Index, then: Sequence[Node], otherwise: Sequence[Node] = ()) -> tuple[Node, ...]:
    if condition in (TRUE, FALSE):
        return tuple(then if condition == TRUE else otherwise)
    return (If(condition, tuple(then), tuple(otherwise)),)


def covering(loop: For, ranges: Ranges) -> For | None:
    """`loop` with a constant length, as unrolling needs: between its closest bounds that lie a constant apart, if any.

    Each iteration tests the other bounds.
    """
    pairs = [(start, end) for start, end in product(loop.starts, loop.ends) if (end - start).is_constant]
    if not pairs:
        return None
    (start, end), variable = min(pairs, key=lambda pair: (pair[1] - pair[0]).constant), index(loop.variable)
    tests = [at_least(variable, other) for other in loop.starts if other != start]
    tests += [at_least(other, variable) for other in loop.ends if other != end]
    inside = ranges.between(loop.variable, start, end).simplify(all_of(*tests))
    return replace(loop, first=start, last=end, body=branch(inside, loop.body))
