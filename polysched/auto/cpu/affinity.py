"""Keep the rows of a grid in the cores that work on them.

    for t
      for i: old[i, :] = a[i, :]                   too quick to repay threads by itself
      threads for i: a[i, :] = f(old, i)

Left to one thread, the copy would pull all of `a` out of the other cores' caches in each iteration, and they would pull
`old` back. With the same shares as the sweep, each core finds its own rows.
"""

from collections.abc import Iterator

from polysched.analysis.dependences import is_parallel
from polysched.analysis.liveness import written_under
from polysched.auto.cpu.nesting import is_innermost
from polysched.auto.nests import arrays_under, outermost_under
from polysched.auto.plan import Plan
from polysched.cost.choice import is_clearly_faster
from polysched.cost.host_time import WAKING_SECONDS
from polysched.cost.shapes.host_loops import plain_seconds
from polysched.model.tree import Loop, Node


def beside_threads(plan: Plan) -> Iterator[tuple[Loop, Loop]]:
    """The serial nests in time loops that are to be shared out too, each twice, as `share_out` takes them."""
    for time in outermost_under(plan.state.tree):
        if time.binding is None:
            nests = _nests(time.child)
            shared = [nest for nest in nests if nest.binding]
            for name in [nest.name for nest in nests if not nest.binding and _follows(plan, nest, shared)]:
                yield plan.state.loop(name), plan.state.loop(name)


def _nests(node: Node) -> list[Loop]:
    """The outermost loops that are bound, or that have none such inside."""
    found = list[Loop]()
    for loop in outermost_under(node):
        found += [loop] if loop.binding or loop.contents.bindings == {None} else _nests(loop.child)
    return found


def _follows(plan: Plan, nest: Loop, shared: list[Loop]) -> bool:
    """Whether it goes through about the same rows as one of the `shared` nests, and one writes what the other uses."""
    state = plan.state
    if not shared or nest.unroll or is_innermost(nest) or plain_seconds(plan, nest) < WAKING_SECONDS / 2:
        return False

    def is_alike(other: Loop) -> bool:
        fewer, more = sorted(map(plan.length, (nest, other)))
        common = arrays_under(state, nest) & arrays_under(state, other)
        return not is_clearly_faster(fewer, more) and not common.isdisjoint(written_under(state, [nest, other]))

    return any(map(is_alike, shared)) and is_parallel(state, nest)
