"""A value that is None on some paths, as that of a search is. It can be returned, and used where a test shows it there.

found = None                          found = OrNone(x[0], when = x[0] > 0)
if x[0] > 0:                ->
    found = x[0]
if found is not None:                 if when:
    y[0] = found                          y[0] = x[0]
"""

from dataclasses import dataclass
from typing import Any

from polysched.errors import Unsupported
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Tracer
from polysched.model.expressions import Apply, Expression


@dataclass(frozen=True, eq=False)
class OrNone(Tracer):
    """`value` `when` that bool is true, and else None."""

    recorder: Recorder
    value: Any
    when: Any

    def narrowed(self) -> Any:
        """The value, if the branches around show that it is there."""
        recorder, taken = self.recorder, self.recorder.taken()
        known = set() if taken is None else _literals(recorder.inlined(taken), True)
        return self.value if _literals(recorder.inlined(self.when.at()), True) <= known else self

    @staticmethod
    def refusal() -> Unsupported:
        return Unsupported("using a value that may be None", hint="Use it under `if value is not None`.")


def _literals(test: Expression, truth: bool) -> set[tuple[Expression, bool]]:
    """The tests, each with its truth, that together say that `test` has this one."""
    if isinstance(test, Apply) and test.operation == "logical_not":
        return _literals(test.operands[0], not truth)
    if isinstance(test, Apply) and test.operation == ("logical_and" if truth else "logical_or"):
        return set().union(*(_literals(operand, truth) for operand in test.operands))
    return {(test, truth)}
