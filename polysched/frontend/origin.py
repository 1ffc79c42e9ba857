"""The function that a program was traced from, so that it can be traced again with an extent left open."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from polysched.errors import Unsupported
from polysched.frontend.parameters import BoundArguments, bind
from polysched.frontend.trace import trace_call
from polysched.model.dtypes import NAMES
from polysched.model.signature import ArrayParameter
from polysched.model.state import State
from polysched.polyhedra.names import fresh


@dataclass(frozen=True)
class TracedCall:
    """`call` is flattened, and has None for each array. A pickled program has lost its `function`."""

    function: Callable[..., Any] | None
    call: BoundArguments

    @staticmethod
    def of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], state: State) -> TracedCall:
        call = bind(function, args, kwargs).flattened(specs=True)
        arrays = {one.name: None for one in state.signature.parameters if type(one) is ArrayParameter}
        return TracedCall(function, call._replace(values=call.values | arrays, omitted=call.omitted.difference(arrays)))

    def at_any_length(self, state: State, arrays: Collection[str], axis: int) -> State | None:
        """`state` with a symbol as the extent of `arrays` along `axis`. None if that extent is not fixed."""
        if not all(state.arrays[name].shape[axis].is_constant for name in arrays):
            return None
        if self.function is None:
            hint = "Ask before pickling it, or trace it with symbolic sizes."
            raise Unsupported("A halo of a program of fixed sizes that has been pickled", hint=hint)
        values, length = dict(self.call.values), fresh("LENGTH", state.sizes.names, "_")
        for parameter in state.signature.parameters:
            if type(parameter) is ArrayParameter:
                array = state.arrays[parameter.array]
                extents = (length if array.name in arrays and n == axis else str(x) for n, x in enumerate(array.shape))
                values[parameter.name] = f"{NAMES[array.dtype]}[{','.join(extents)}]"
        return trace_call(self.function, self.call._replace(values=values), frozenset(), specs=True, keeps=True).state

    def __reduce__(self) -> tuple[Any, ...]:
        return TracedCall, (None, BoundArguments({}, 0, {}, frozenset()))
