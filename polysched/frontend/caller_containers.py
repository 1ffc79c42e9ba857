"""The containers of the caller in a result: what the function has changed in them, and what it passes back."""

from collections.abc import Sequence
from typing import Any

from polysched.arguments.snapshots import Identity, known_kind
from polysched.arguments.trees import entries, parts_of
from polysched.errors import Unsupported
from polysched.frontend.parameters import BoundArguments
from polysched.frontend.return_values import describe_result
from polysched.frontend.tracing.dtype_rules import dtype_of
from polysched.frontend.tracing.optional import OrNone
from polysched.frontend.tracing.queries import is_array, is_python_number, is_traced
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Size
from polysched.model.signature import TUPLE, ArgumentPart, ArrayResult, ConstantResult, Result, Results

_PYTHON_TYPES: dict[str, Any] = {"b": "bool", "i": "int", "f": "float", "c": "complex"}


class CallerContainers:
    """`args` and `keywords` are for the function. They have a copy of each container of a tree, which it may change."""

    def __init__(self, recorder: Recorder, call: BoundArguments, values: Sequence[Any]) -> None:
        self._recorder, self._unwrap = recorder, recorder.ownership.unwrap
        self.args, self.keywords = call.arguments(values)
        trees, leaves = call.trees or [(name, None) for name in call.values], set(map(id, values))
        self._parts = parts_of(trees, (*self.args, *self.keywords.values()))
        self._numbers = {id(part): number for number, part in enumerate(self._parts)}
        self._copies = [recorder.ownership.own(part) for part in self._parts if id(part) not in leaves]
        self._before = [self._contents(each) for each in self._copies]
        self._passes_back, self._repeats = False, call.repeats
        # As in `Signature`.
        self.identities: dict[tuple[int, int, bool], None] = {}

    def are_identical(self, a: Any, b: Any) -> bool | None:
        """Whether two containers or two arrays of the arguments are one for the caller. None for other values."""
        numbers = [self._numbers.get(id(each)) for each in (a, b)]
        is_copy = [any(each is copy for copy in self._copies) for each in (a, b)]
        if numbers[0] is None or numbers[1] is None or not (all(is_copy) or (is_array(a) and is_array(b))):
            if any(is_copy) and type(a) is type(b):
                hint = "Compare their positions in a list, or give each a name to compare."
                raise Unsupported(
                    f"`is` between a {type(a).__name__} that is an argument and one that is not", hint=hint
                )
            return None
        first, second = numbers[0], numbers[1]
        is_same = self._repeats.get(first, first) == self._repeats.get(second, second)
        self.identities[first, second, is_same] = None
        return is_same

    def _contents(self, container: Any) -> object:
        return [(type(key), key, Identity(self._unwrap(item))) for key, item in (entries(container) or {}).items()]

    def describe(self, value: Any, returned: list[str]) -> tuple[Result, tuple[int, ...] | None]:
        """The `result` and the `changed` of the signature. `returned` is as for `describe_result`."""
        changed = [each for each, old in zip(self._copies, self._before, strict=True) if self._contents(each) != old]
        result = self._described(value, bool(changed), False, returned)
        if not changed and not self._passes_back and not self.identities:
            return result, None
        contents = [self._described(entries(each), True, True, returned) for each in changed]
        return Results(TUPLE, (result, *contents)), tuple(self._numbers[id(each)] for each in changed)

    def _described(self, value: Any, has_changes: bool, is_state: bool, returned: list[str]) -> Result:
        """A number that `is_state` is likely to be passed in again, and so must keep Python's type."""
        value = self._unwrap(value)
        if isinstance(value, OrNone):
            parts = (self._described(x, has_changes, is_state, returned) for x in (value.when, value.value, None))
            return Results("choice", tuple(parts))
        found = self._recorder.ownership.opened(value)
        is_given = id(value) in self._numbers and not is_array(value) and not isinstance(value, int | Size)
        is_object = known_kind(value) is None and not is_traced(value) and not isinstance(value, type)
        if is_given and (is_state or is_object or (has_changes and found is not None)):
            self._passes_back = True
            return ConstantResult(ArgumentPart(self._numbers[id(value)]))
        if found is not None and not is_traced(found[0].keys):
            container = found[0]._replace(keys=tuple(map(self._unwrap, found[0].keys)))
            is_state = is_state or container.kind not in (tuple, list, dict)
            return Results(container, tuple(self._described(x, has_changes, is_state, returned) for x in found[1]))
        result = describe_result(self._recorder, value, returned)
        if is_state and isinstance(result, ArrayResult) and is_python_number(value):
            return Results(_PYTHON_TYPES[dtype_of(value).kind], (result,))
        return result
