"""Counting what a call moves, on the simulator."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from polysched.runtime.call_plan import CallPlan, PlannedLaunch
from polysched.runtime.simulator.engine import Counts
from polysched.runtime.simulator.simulation import Simulation


@dataclass(frozen=True)
class Traffic:
    """What a call would move on a GPU, before any cache. The figures are estimates unless they are `exact`.

    `load_widths` and `store_widths` map bytes to the number of global accesses of that width. `transactions` counts
    the 32-byte sectors that each warp's requests touch, and `bank_conflicts` the extra passes over shared memory.
    `temporary_bytes` is the memory that the call takes beyond its arguments and results. An atomic update also
    counts as a store.
    """

    launches: int
    loaded_bytes: int
    stored_bytes: int
    load_widths: Mapping[int, int]
    store_widths: Mapping[int, int]
    transactions: int
    shared_bytes: int
    bank_conflicts: int
    global_atomics: int
    shared_atomics: int
    temporary_bytes: int
    bytes_by_array: Mapping[str, int]
    transactions_by_array: Mapping[str, int]
    exact: bool
    result: Any = field(repr=False, compare=False)

    @property
    def global_bytes(self) -> int:
        return self.loaded_bytes + self.stored_bytes


def count(plan: CallPlan, values: Sequence[object], slots: list[Any], edge_blocks: int | None) -> Traffic:
    """A checked run. With `edge_blocks`, only so many blocks run at each end of a grid, unless data ends a loop."""
    most = math.inf if edge_blocks is None or plan.executable.waits_for_data else 2 * edge_blocks
    exact = all(math.prod(launch.grid) <= most for launch in plan.launches)
    call, total = Simulation(plan, values, slots, checked=True, poison=exact), Counts()
    launches = 0
    for launch in call.launches():
        launches += 1
        if edge_blocks and math.prod(launch.grid) > most:
            _extrapolate(call, launch, edge_blocks, total)
        else:
            call.run(launch, counts=total)
        if exact:
            call.raise_fault()
    loads, stores = ({2**power: n for power, n in enumerate(row) if n} for row in total.accesses)
    return Traffic(
        launches=launches,
        loaded_bytes=sum(width * n for width, n in loads.items()),
        stored_bytes=sum(width * n for width, n in stores.items()),
        load_widths=loads,
        store_widths=stores,
        transactions=sum(total.sectors),
        shared_bytes=total.shared_bytes,
        bank_conflicts=total.bank_conflicts,
        global_atomics=total.atomics[0],
        shared_atomics=total.atomics[1],
        temporary_bytes=sum(allocation.nbytes for allocation in plan.allocations if not allocation.is_result),
        bytes_by_array={name: asked for name, (asked, _) in call.counters.items() if asked},
        transactions_by_array={name: sectors for name, (_, sectors) in call.counters.items() if sectors},
        exact=exact,
        result=call.result(),
    )


def _extrapolate(call: Simulation, launch: PlannedLaunch, edge_blocks: int, total: Counts) -> None:
    """The blocks between the edges of the grid count as much as its first ones."""
    blocks, first = range(math.prod(launch.grid)), Counts()
    times = (len(blocks) - edge_blocks) / edge_blocks
    before = {name: counters[:] for name, counters in call.counters.items()}
    call.run(launch, blocks[:edge_blocks], first)
    for name, counters in call.counters.items():
        counters[:] = [old + round((new - old) * times) for old, new in zip(before[name], counters, strict=True)]
    call.run(launch, blocks[-edge_blocks:], total)
    total.add(first, times)
