"""Put all of a kernel's first loads in flight together."""

from collections.abc import Mapping
from itertools import takewhile

from polysched.lower.lowered import Item, works
from polysched.model.arrays import Array
from polysched.model.expressions import Element
from polysched.model.statements import Assign


def loads_first(items: tuple[Item, ...], buffers: Mapping[str, Array]) -> tuple[Item, ...]:
    """`items` with the opening copies into registers ahead of those into shared memory, which wait for their loads.

    The opening copies read only global memory and write only buffers, and those of one buffer keep their order.
    """

    def filled(item: Item) -> Array | None:
        match [body for work, _ in works([item]) for body in work.bodies]:
            case [Assign(target, Element() as source)] if source.array not in buffers:
                return None if source.children or target.children else buffers.get(target.array)
        return None

    targets = [target for target in takewhile(bool, map(filled, items)) if target]
    order = sorted(range(len(targets)), key=lambda n: targets[n].scope != "register")
    return (*(items[n] for n in order), *items[len(targets) :])
