"""A loop that data may stop. It gets a flag, and nothing outside the loop changes in an iteration where that is false.

    while x > 1:            going = x > 1
        x = x / 2     ->    for _ in range(unbounded):
                                x = where(going, x / 2, x)
                                going = where(going, x > 1, going)

So the statements mean the right thing under any step that keeps their dependences. `analysis/exits.py` finds the flag
again, and the generated loop ends as soon as it is false.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from polysched.frontend.python.control.conditions import Condition
from polysched.frontend.python.control.scalar_phis import carried_scalar
from polysched.frontend.tracing.builders import both
from polysched.frontend.tracing.conversions import read
from polysched.frontend.tracing.dtype_rules import kind_of, unit_of
from polysched.frontend.tracing.facts import Scope
from polysched.frontend.tracing.memory_order import kept_order
from polysched.frontend.tracing.queries import is_array, is_number, is_union_array, is_union_number
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Tensor, whole
from polysched.model.dtypes import BOOL
from polysched.model.expressions import IndexValue, test, unspecified
from polysched.model.index import all_of


@dataclass(frozen=True)
class Stopping:
    """`goes_on` evaluates the test at the end of an iteration. The loop starts at all if the bool `entered` is true.

    One that `is_counted` also ends with its range. The test reads the `carried` variables after an inner loop.
    """

    goes_on: Callable[[], Condition]
    entered: Any = True
    is_counted: bool = True
    carried: frozenset[str] = frozenset()


class Going:
    """The flag of one loop. On a branch that is not taken it starts as false, whatever the data there may be."""

    def __init__(self, recorder: Recorder, stopping: Stopping) -> None:
        self._recorder, self._stopping = recorder, stopping
        facts, entered = recorder.facts, read(recorder, stopping.entered, BOOL)
        if on_data := [condition for condition in facts.scope.conditions if facts.data_sizes.among(condition)]:
            entered = test("logical_and", IndexValue(BOOL, all_of(*on_data)), entered)
        self._flag = carried_scalar(recorder, "going", recorder.taken(entered) or entered).at()

    def inside(self, scope: Scope) -> Scope:
        return replace(scope, predicate=both(scope.predicate, self._flag))

    def test(self) -> Any:
        return self._stopping.goes_on().value(self._recorder)

    def update(self, goes_on: Any) -> None:
        """The last operation of an iteration."""
        self._recorder.write("rebind", (), self._flag, read(self._recorder, goes_on, BOOL))


def stand_in(recorder: Recorder, value: Any) -> Any:
    """Any value of the same kind, for a variable that the loop is sure to assign. None if there is no simple one."""
    if is_number(value):
        return None if is_union_number(value) else unit_of(kind_of(value))
    if not is_array(value) or is_union_array(value) or any(map(recorder.facts.varies, value.extents)):
        return None
    assert isinstance(value, Tensor)
    return whole(recorder, recorder.define(unspecified(value.dtype), value.extents, kept_order(value.ndim, [value])))
