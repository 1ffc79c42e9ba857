"""A second version of a kernel's body, without the conditions that only blocks at the edge of a grid can fail."""

from collections.abc import Iterable
from dataclasses import replace

from polysched.lower.gpu.items import accesses
from polysched.lower.lowered import Item, Items, LoweredKernel, Work, with_works, works
from polysched.model.expressions import (
    Apply,
    Constant,
    Element,
    Expression,
    IndexValue,
    choice_by_index,
    constant,
    loads_of,
    postorder,
)
from polysched.model.index import FALSE, TRUE, Atom, Call, Index, all_of, at_least, index
from polysched.model.ranges import Ranges
from polysched.model.state import State
from polysched.model.statements import Assign, Body, rewritten

# Stands for a size, to tell which way a condition goes in the middle of a grid.
_LARGE = 1 << 20
# Both sides of a choice are evaluated. With so many loads in each, it pays to leave one out.
_COSTLY_LOADS = 4


def interior(state: State, kernel: LoweredKernel, items: tuple[Item, ...]) -> tuple[Index, tuple[Item, ...]] | None:
    """A condition on the block, and `items` as they are where it holds. None if no block or every block meets it.

    An axis along which every block is at an edge keeps its conditions.
    """
    blocks = {name: extent for axis in kernel.axes if axis.is_block for name, extent in axis.dims}
    of_grid = {*blocks, *state.sizes.names}
    uniform = {*of_grid, *kernel.host_variables}
    middle = dict.fromkeys(uniform, _LARGE)
    middle |= {name: extent.evaluate(middle) // 2 for name, extent in blocks.items()}
    margins: dict[Index, int] = {}  # The interior is where each key plus its margin is at least 0.
    outcomes: dict[Work, dict[Call, tuple[Index, Index]]] = {}  # For each test, its key and its outcome there.
    for work, _ in works(items):
        tests = [test for test in _tests(work.bodies) if test.operands[0].variables & of_grid]
        if not tests:
            continue
        ranges, outcomes[work] = Ranges.of_sizes(work.where), {}
        for test in tests:
            (value,) = test.operands
            fixed = Index(tuple(term for term in value.terms if index(term[0]).variables <= uniform))
            low, high = ranges.interval(value - fixed)
            above = (fixed, low, TRUE) if test.operator == "ge" else (fixed, low - 1, FALSE)
            for side, margin, outcome in above, (-fixed, -high - 1, FALSE):
                if side.evaluate(middle) + margin >= 0:
                    margins[side] = min(margins.get(side, int(margin)), int(margin))
                    outcomes[work][test] = side, outcome
    bounds = {side: at_least(side + margin, 0) for side, margin in margins.items()}
    bounds = {side: bound for side, bound in bounds.items() if all_of(bound, bounds.get(-side, TRUE)) != FALSE}
    if (condition := all_of(*bounds.values())).is_constant:
        return None
    new: dict[Work, list[Work]] = {}
    for work, known in outcomes.items():
        settled: dict[Atom, Index] = {test: outcome for test, (side, outcome) in known.items() if side in bounds}
        new[work] = [replace(work, bodies=tuple(_settled(body, settled) for body in work.bodies))]
    return condition, _without_unread(with_works(items, new), {buffer.name for buffer in kernel.buffers})


def has_costly_edges(items: Items) -> bool:
    """Whether many loads are only on one side of some choice by index, as in a sweep with its boundary statements."""
    values = [body.value for work, _ in works(items) for body in work.bodies if isinstance(body, Assign)]
    choices = [choice for node in postorder(values) if isinstance(node, Apply) and (choice := choice_by_index(node))]
    sides = (({*loads_of(choice.then)}, {*loads_of(choice.otherwise)}) for choice in choices)
    return any(min(len(then - otherwise), len(otherwise - then)) >= _COSTLY_LOADS for then, otherwise in sides)


def _without_unread(items: Items, buffers: set[str]) -> Items:
    """`items` without the work that fills one of the `buffers` which only blocks at the edge read."""
    while True:
        unread = buffers - {access.array for access in accesses(*items) if not access.writes}
        idle = [work for work, _ in works(items) if _only_copies_to(work, unread)]
        if not idle:
            return items
        items = with_works(items, dict.fromkeys(idle, ()))


def _only_copies_to(work: Work, buffers: set[str]) -> bool:
    match work.bodies:
        case [Assign(target, Element() | Constant() as source)]:
            return target.array in buffers and not source.children
    return False


def _tests(bodies: Iterable[Body]) -> list[Call]:
    """The comparisons in the guards and the conditions of `bodies`."""
    nodes = postorder(root for body in bodies if isinstance(body, Assign) for root in (body.target, body.value))
    values = (x.guard if isinstance(x, Element) else x.value for x in nodes if isinstance(x, Element | IndexValue))
    return list(dict.fromkeys(call for value in values for call in value.calls() if call.operator in ("ge", "eq")))


def _settled(body: Body, settled: dict[Atom, Index]) -> Body:
    """`body` with the outcomes of the `settled` comparisons put in."""
    written = body.target.array if isinstance(body, Assign) else None

    def change(node: Expression) -> Expression:
        match node:
            case Apply(_, "where", (IndexValue(_, condition), then, otherwise)) if condition.is_constant:
                return then if condition.constant else otherwise
            case Element(array=array, guard=guard) if guard == FALSE and array != written:
                return constant(0, node.dtype)
        return node

    return rewritten(body, change, lambda value: value.rewrite(settled.get))
