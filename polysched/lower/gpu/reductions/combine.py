"""Expand a `Reduce` mark: each thread folds its own terms, and then the threads combine their shares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from polysched.analysis.accumulation import Accumulation, accumulation
from polysched.analysis.folds import Operator
from polysched.analysis.spans import is_longer
from polysched.lower.gpu.reductions.scan import may_scan, scanned
from polysched.lower.gpu.reductions.thread_group import ThreadGroup
from polysched.lower.gpu.thread_mapping import WARP
from polysched.lower.lowered import Item, Items, Work, box, serial_nest, with_works
from polysched.model.affine import to_sizes
from polysched.model.expressions import Element, Shuffle
from polysched.model.index import ZERO, all_of, equal, index
from polysched.model.statements import Assign
from polysched.model.tree import VIRTUAL, loops

# A thread that adds more terms than this, one after another, does so in a wider type.
LONGEST_SHARE = 1024


@dataclass(frozen=True)
class _Share:
    """A thread's `partial` result for one element, and the work that updates that element."""

    target: Element
    operator: Operator
    partial: Element
    works: list[Work]


def combined(items: Sequence[Item], group: ThreadGroup, arrays: Sequence[str]) -> Items:
    """`items` with their updates of `arrays` going to registers, and the work that folds those into the arrays.

    Lanes of a warp combine by butterfly shuffles, and warps through shared memory, always in the same order. Every
    thread of the group ends up with the total. A product of floats is taken in order, as a scan is, if the loops allow.
    """
    found = {array: accumulation(group.mapping.state, group.mark, array) for array in arrays}
    for array, one in found.items():
        if one.keeps_order and len(list(group.updates(items, [array]))) == 1 and may_scan(group):
            items, arrays = scanned(items, group, array), [other for other in arrays if other != array]

    shares: dict[Element, _Share] = {}
    new: dict[Work, list[Work]] = {}
    for work, update in group.updates(items, arrays):
        if _needs_width(group, found[update.target.array]):
            update = update.widened().out_of_order()
        if update.target not in shares:
            partial = group.register(update.target.array, "share", update.operator.dtype, group.outer_lanes(work))
            shares[update.target] = _Share(update.target, update.operator, partial, [])
        share = shares[update.target]
        share.works.append(work)
        new[work] = [replace(work, bodies=(update.operator.into(share.partial, update.term),))]

    shuffled = _shuffled(group)
    masks = [group.strides[name] << bit for name, count in shuffled.items() for bit in range(count.bit_length() - 1)]
    before, exchanges, stores, after = list[Item](), list[Item](), list[Item](), list[Item]()
    for share in shares.values():
        partial, operator, lanes = share.partial, share.operator, group.outer_lanes(share.works[0])
        everyone = group.everyone(share.works)
        start = Work((Assign(partial, operator.neutral),), everyone, lanes)
        before.append(start)
        for mask in reversed(masks):
            other = Shuffle(partial.dtype, "xor", partial, mask, WARP)
            exchanges.append(Work((operator.into(partial, other),), group.uniform(share.works), lanes))
        if any(count < group.extents[name] for name, count in shuffled.items()):
            store, gather = _through_shared(group, share, shuffled)
            stores.append(store)
            after += [start, *gather]
        after.append(Work((operator.into(share.target, partial),), group.leader(share.works), lanes))
    return (*before, *with_works(items, new), *exchanges, *stores, *after)


def _needs_width(group: ThreadGroup, found: Accumulation) -> bool:
    """Whether a thread's share could overflow, or lose many more bits than NumPy's sum does."""
    state = group.mapping.state
    if found.keeps_order:
        return True
    own = loops(group.mark)
    return not state.fastmath and any(
        state.statements[place.leaf.statement].run
        and is_longer(state, [x for x in place.loops if x in own and x.binding in (None, VIRTUAL)], LONGEST_SHARE)
        for place in found.updates
    )


def _shuffled(group: ThreadGroup) -> dict[str, int]:
    """For each thread variable of the group, how many neighbouring values of it the shuffles of a warp combine."""
    counts = {}
    for name in group.threads:
        stride, extent = group.strides[name], group.extents[name]
        counts[name] = min(extent & -extent, WARP // stride) if group.has_whole_warps and WARP % stride == 0 else 1
    return counts


def _through_shared(group: ThreadGroup, share: _Share, shuffled: dict[str, int]) -> tuple[Work, Items]:
    """The work in which each butterfly stores its result, and the loops in which every thread folds all of those."""
    lanes, everyone = group.outer_lanes(share.works[0]), group.everyone(share.works)
    slots = {name: extent // shuffled.get(name, 1) for name, extent in group.extents.items()}
    extents = [*(lane.extent for lane in lanes), *slots.values()]
    scratch = group.allocator.dense(share.target.array, "warps", share.partial.dtype, extents, "shared")
    own = [index(lane.variable) for lane in lanes]

    mine = [index(name) // shuffled.get(name, 1) if count > 1 else ZERO for name, count in slots.items()]
    first = all_of(*(equal(index(name) % count, 0) for name, count in shuffled.items()))
    store = Assign(Element(scratch.dtype, scratch.name, (*own, *mine)), share.partial)

    counters = {name: group.mapping.variable("warp") for name in group.threads if slots[name] > 1}
    theirs = [index(counters[name]) if name in counters else slot for name, slot in zip(slots, mine, strict=True)]
    fold = share.operator.into(share.partial, Element(scratch.dtype, scratch.name, (*own, *theirs)))
    gather = Work((fold,), everyone.intersect(box((counters[name], slots[name]) for name in counters)), lanes)
    gathers = serial_nest(list(counters.values()), (gather,), unroll=True)
    return Work((store,), everyone.intersect(to_sizes(first)), lanes), gathers
