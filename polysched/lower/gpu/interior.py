"""A second version of a kernel's body, without the conditions that only blocks at the edge of a grid can fail."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from polysched.lower.lowered import Item, LoweredKernel, Work, with_works, works
from polysched.model.expressions import Apply, Element, Expression, IndexValue, constant, postorder, rewrite
from polysched.model.index import FALSE, TRUE, Atom, Call, Index, all_of, at_least, index
from polysched.model.ranges import Ranges
from polysched.model.state import State
from polysched.model.statements import Assign, Body, mapped

# Stands for a size, to tell which way a condition goes in the middle of a grid.
_LARGE = 1 << 20


def interior(state: State, kernel: LoweredKernel, items: tuple[Item, ...]) -> tuple[Index, tuple[Item, ...]] | None:
    """A condition on the block, and `items` as they are where it holds. None if no block or every block meets it."""
    blocks = {name: extent for axis in kernel.axes if axis.is_block for name, extent in axis.dims}
    steady = {*blocks, *state.sizes.names, *kernel.host_variables}
    middle = dict.fromkeys(steady, _LARGE)
    middle |= {name: extent.evaluate(middle) // 2 for name, extent in blocks.items()}
    needs: dict[Index, int] = {}
    new: dict[Work, list[Work]] = {}
    for work, _ in works(items):
        if not (
            tests := [
                test for test in _tests(work.bodies) if test.operands[0].variables & (steady - {*kernel.host_variables})
            ]
        ):
            continue
        ranges, settled = Ranges.of_sizes(work.where), dict[Atom, Index]()
        for test in tests:
            (value,) = test.operands
            fixed = Index(tuple(term for term in value.terms if index(term[0]).variables <= steady))
            low, high = ranges.interval(value - fixed)
            above = (fixed, low, TRUE) if test.operator == "ge" else (fixed, low - 1, FALSE)
            for side, margin, outcome in above, (-fixed, -high - 1, FALSE):
                if side.evaluate(middle) + margin >= 0:
                    needs[side], settled[test] = min(needs.get(side, int(margin)), int(margin)), outcome
        new[work] = [replace(work, bodies=tuple(_settled(body, settled) for body in work.bodies))]
    condition = all_of(*(at_least(fixed + margin, 0) for fixed, margin in needs.items()))
    return None if condition.is_constant else (condition, with_works(items, new))


def _tests(bodies: Iterable[Body]) -> list[Call]:
    """The comparisons in the guards and the conditions of `bodies`."""
    nodes = postorder(root for body in bodies if isinstance(body, Assign) for root in (body.target, body.value))
    values = (
        node.guard if isinstance(node, Element) else node.value
        for node in nodes
        if isinstance(node, Element | IndexValue)
    )
    return list(dict.fromkeys(call for value in values for call in value.calls() if call.operator in ("ge", "eq")))


def _settled(body: Body, settled: dict[Atom, Index]) -> Body:
    def change(node: Expression) -> Expression:
        match node:
            case Apply(_, "where", (IndexValue(_, condition), then, otherwise)) if condition.is_constant:
                return then if condition.constant else otherwise
            case Element(guard=guard) if guard == FALSE and not (
                isinstance(body, Assign) and node.array == body.target.array
            ):
                return constant(0, node.dtype)
        return node

    return mapped(body, lambda root: rewrite(root, change, lambda value: value.rewrite(settled.get)))
