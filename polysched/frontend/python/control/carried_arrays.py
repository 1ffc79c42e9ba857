"""The array variables that a loop rebinds. Each is copied into an `ArrayPhi`, unless they only change places.

    a = a * 2          `a` is a copy that each iteration overwrites
    a, b = b, a        the body is traced in two phases, one for each way round, and nothing is copied

The plan starts with neither. Whatever shows it wrong revises it, and raises `Retrace`.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

from polysched.errors import Unsupported
from polysched.frontend.numpy.result_orders import mark_if_uncertain
from polysched.frontend.python.control.array_phis import ArrayPhi, note_copy
from polysched.frontend.python.control.conditions import condition_of, merge_cases
from polysched.frontend.python.control.scalar_phis import carried_scalar
from polysched.frontend.python.control.variables import Deferred, Peel, Retrace, supersede
from polysched.frontend.tracing.conversions import copied
from polysched.frontend.tracing.iteration_spaces import IterationSpace
from polysched.frontend.tracing.queries import is_array
from polysched.frontend.tracing.tracers import Case, Masked, Tensor, size
from polysched.frontend.tracing.unions import cases_by_dtype
from polysched.model.dtypes import INT64, DType
from polysched.model.expressions import constant
from polysched.model.index import Index, equal

_MAX_PERIOD = 4


class CarriedArrays:
    """Those of `loop`. `initial` has the variables as it finds them."""

    def __init__(self, loop: object, space: IterationSpace, initial: Mapping[str, Any], data_ends_it: bool) -> None:
        self._loop, self._space, self._initial, self._data_ends_it = loop, space, initial, data_ends_it
        self._recorder = space.recorder
        self.copied: set[str] = set()
        self.swaps: dict[str, str] = {}  # The variable whose array each gets in an iteration.
        self._unstable_order: set[str] = set()  # The `copied` whose layout may differ between iterations.
        self._dtypes: dict[str, list[DType]] = {}  # Of the `copied` that have union types.
        self._capacities: dict[str, dict[int, Index]] = {}  # Of the `copied` whose lengths change.
        # These belong to one attempt at the body.
        self.phis: dict[str, ArrayPhi] = {}
        self._phases: list[dict[str, Any]] = []
        self._next_phase: Tensor | None = None

    def make_phi(self, name: str) -> None:
        first = self._initial[name]
        dtypes = self._dtypes.get(name, list(cases_by_dtype(first)))
        self.phis[name] = ArrayPhi(name, first, dtypes, name in self._unstable_order, self._capacities.get(name, {}))

    def find_phases(self) -> list[dict[str, Any]]:
        """The arrays that change places, as each iteration of one period finds them."""
        self._phases = [first := {name: self._initial[name] for name in self.swaps}]
        while True:
            following = {name: self._phases[-1][source] for name, source in self.swaps.items()}
            if all(following[name] is first[name] for name in following):
                return self._phases
            if len(self._phases) == _MAX_PERIOD:
                construct = f"arrays that take more than {_MAX_PERIOD} iterations to get back to their places"
                raise Unsupported(construct, hint="Copy their elements instead, as in `a[:] = b`.")
            self._phases.append(following)

    def count_phases(self) -> None:
        """For a loop that data may stop: only the run knows in which phase."""
        if len(self._phases) > 1:
            self._next_phase = carried_scalar(self._recorder, "phase", constant(0, INT64))

    def revise(self, expected: Mapping[str, Any], variables: Mapping[str, Any]) -> NoReturn:
        """For variables with no phi that an iteration has not left as `expected`."""
        changed = list(expected)
        if self.swaps:
            hint = "Copy its elements instead, as in `a[:] = b`."
            raise Unsupported(f"rebinding `{changed[0]}` in a loop whose arrays change places", hint=hint)
        for name in changed:
            for side in expected[name], variables.get(name):
                if isinstance(side, Masked):
                    side.compact()
            if not (is_array(expected[name]) and is_array(variables.get(name))):
                raise Peel(self._loop, name)
        swaps = {name: other for name in changed for other in changed if expected[other].is_same_view(variables[name])}
        if sorted(swaps.values()) == changed and not self.copied:
            self.swaps = swaps
        else:
            self.copied.update(changed)
        raise Retrace

    def end_iteration(self, variables: dict[str, Any], assigned: Iterable[str], next_phase: int) -> None:
        """Give each phi its next value. All are read before any is written."""
        for name in assigned:
            if name not in self.phis and self.holds(view := variables.get(name)):
                assert isinstance(view, Tensor)
                variables[name] = copied(view)  # For whoever reads it after the loop: its phi is about to change.
                note_copy(name, view, variables[name])
        moves, writes = [], []
        for name in sorted(self.copied):
            array = self._suited(name, variables.get(name))
            for copy, value in self.phis[name].next_copies(array):
                if not self._fits(name, value, copy):
                    raise Peel(self._loop, name)
                if mark_if_uncertain(copy, value):
                    self._unstable_order.add(name)
                    raise Retrace
                supersede(name, value)
                moves.append((name, value, copy))
                writes.append((copy, copied(value)))
            writes += self.phis[name].next_scalars(array)
        for target, snapshot in writes:
            self._recorder.write("rebind", target.extents, target.at(), snapshot.at())
        for move in moves:
            note_copy(*move)
        if self._next_phase is not None:
            self._recorder.write("rebind", (), self._next_phase.at(), constant(next_phase, INT64))

    def _suited(self, name: str, array: Any) -> Tensor:
        """The next value of a variable, if its phi has the dtypes and the room for it."""
        phi = self.phis[name]
        if not isinstance(array, Tensor) or array.scalar:
            raise Peel(self._loop, name)
        if phi.lacks_a_case_of(array):
            self._dtypes[name] = list(dict.fromkeys([*cases_by_dtype(array), *phi.copies]))
            raise Retrace
        if array.ndim == self._initial[name].ndim and (capacities := phi.capacities_for(array, self._data_ends_it)):
            self._capacities[name] = capacities
            raise Retrace
        return array

    def _fits(self, name: str, value: Tensor, phi: Tensor) -> bool:
        if (value.dtype, value.ndim) != (phi.dtype, phi.ndim):
            return False
        pairs = zip(value.extents, phi.extents, strict=True)
        return all(self._recorder.facts.require(f"carrying {name}", equal(*pair)) for pair in pairs)

    def holds(self, value: Any) -> bool:
        """Whether `value` is a view of a phi."""
        return isinstance(value, Tensor) and any(phi.holds(value) for phi in self.phis.values())

    def after_swaps(self, name: str) -> Deferred:
        return Deferred(partial(self._in_the_last_phase, [places[name] for places in self._phases]))

    def _in_the_last_phase(self, arrays: list[Tensor]) -> Any:
        recorder = self._recorder
        if self._next_phase is not None:
            phase: Any = self._next_phase
            return merge_cases(recorder, [Case(phase == n, array) for n, array in enumerate(arrays)])
        remainder = recorder.facts.length(self._space.count) % len(arrays)
        cases = [Case(size(recorder, equal(remainder, n), True), array) for n, array in enumerate(arrays)]
        possible = [case for case in cases if condition_of(recorder, case.when).decided is not False]
        return merge_cases(recorder, possible)
