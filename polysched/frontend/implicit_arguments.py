"""Arrays from outside a function, as arguments that its callers do not pass.

The first time that the traced code comes to an array in a global, a cell or an attribute, the program gains a parameter
for it, and the code goes on with a traced array. What the parameter is given depends on who asks:

    `jit`                           the array that is there at each call
    `trace`                         a copy of the array as it is now, unless it is written or is on a GPU
    an array that Python computes   that array, if it is too large to be spelled out in a kernel

An array stays a constant where `constants` says so, and where no kernel could take it.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from polysched.arguments.buffers import describe
from polysched.arguments.copies import filled
from polysched.arguments.implicit import ImplicitArrays, Place
from polysched.arguments.snapshots import frozen
from polysched.errors import ArgumentError
from polysched.frontend.constants import Choice, Group
from polysched.frontend.limits import LIMITS
from polysched.frontend.parameters import Arguments
from polysched.frontend.python.outside.guards import Guards
from polysched.frontend.tracing.conversions import MAX_CONSTANT_ELEMENTS
from polysched.frontend.tracing.recorder import Recorder, axis_names
from polysched.frontend.tracing.tracers import Tensor
from polysched.model.dtypes import BOOL
from polysched.model.expressions import Element, Expression, Scalar, postorder, variables_of
from polysched.model.signature import ImplicitParameter

# A table with more rows than this holds data, and not a shape or the offsets of a stencil.
_MOST_ROWS = 32
_AXES = axis_names(LIMITS["axes in an array"])


class StaleConstant(Exception):
    """The trace has written to memory of which the program holds a copy, and must start again with the array itself."""


class ImplicitArguments:
    """`values` are the traced values of the explicit `arguments`. A program that `keeps` arrays is given copies."""

    def __init__(
        self, arguments: Arguments, values: list[Any], recorder: Recorder, guards: Guards, choice: Choice, keeps: bool
    ) -> None:
        self._arguments, self._recorder, self._guards, self._choice = arguments, recorder, guards, choice
        self._keeps = keeps
        # By the `id` of an array from outside, what the function has in its place.
        self._traced: dict[int, Any] = {}
        self._explicit = {} if keeps else dict(zip(map(id, arguments.call.values.values()), values, strict=True))
        self._sources: dict[ImplicitParameter, object] = {}
        self._originals: dict[str, object] = {}
        self._constants: dict[object, Tensor] = {}
        recorder.keep, recorder.ask_to_write = self._constant, self._ask_to_write

    def traced(self, value: Any) -> Any:
        """`value`, unless it is an array from outside that the program takes."""
        if (found := self._guards.outside(value)) is None:
            return value
        if id(value) not in self._traced:
            self._guards.compare_with_arguments(value)
            taken = self._explicit.get(id(value))
            if not isinstance(taken, Tensor):
                taken = self._taken(value, *found)
            self._traced[id(value)] = taken
        return self._traced[id(value)]

    def _taken(self, array: Any, name: str, place: Place | None) -> Any:
        self._originals[name] = array
        with suppress(ArgumentError):  # Python may still read from an array that no kernel can.
            if place is not None and (buffer := describe(array)) is not None:
                must_be_read = buffer.on_device or name in self._choice.written
                is_integer, is_small = buffer.dtype.kind in "biu", buffer.size <= MAX_CONSTANT_ELEMENTS
                group = Group.LARGE if not is_small else Group.SMALL_INTEGERS if is_integer else Group.SMALL
                if must_be_read or (self._choice.is_data(name, group) and not self._keeps):
                    return self._add(name, array, place)
                if self._choice.is_data(name, group):
                    self._guards.hold(array)
                    return self._add(name, copy := filled([buffer], [buffer.view()])[0], copy)
        self._guards.hold(array)
        return array

    def _constant(self, array: np.ndarray[Any, Any]) -> Tensor:
        if (key := frozen(array)) not in self._constants:
            copy = np.array(array, order="K")
            self._constants[key] = self._add(self._guards.new_name("table"), copy, copy)
        return self._constants[key]

    def _add(self, name: str, array: object, source: object) -> Tensor:
        parameter, tensor = self._arguments.add(name, array, self._recorder)
        self._sources[parameter] = source
        tensor.storage.is_kept |= not isinstance(source, Place)
        return tensor

    def _ask_to_write(self, constant: object) -> None:
        if not self._choice.written.issuperset(sharing := self._guards.held_beside(constant)):
            self._choice.written.update(sharing)
            raise StaleConstant

    def note_writes(self) -> None:
        """No later attempt may have a constant or a copy for what has been written, or for another view of it."""
        written, known = self._recorder.written_since(0), set(self._choice.written)
        for parameter in self._sources:
            if parameter.array in written:
                sharing = self._guards.held_beside(self._originals[parameter.name])
                self._choice.written.update([parameter.name, *sharing])
                if not known.issuperset(sharing):
                    raise StaleConstant

    def note_bounds(self) -> None:
        """A bound, an extent or a single subscript is better static, if only short tables and floats go into it."""
        recorder, met = self._recorder, self._choice.met
        arrays = (each for each in recorder.storage.values() if each.is_argument and each.dtype != BOOL)
        short = {each.key for each in arrays if all(extent.constant <= _MOST_ROWS for extent in each.extents[:1])}
        eligible = {
            name for name, group in met.items() if group == Group.FLOATS or (group != Group.LARGE and name in short)
        }
        if not met:
            return
        eligible -= self._choice.written
        nodes = [node for operation in recorder.operations for node in (operation.target, *operation.nodes)]
        subscripts = {at for node in nodes if isinstance(node, Element) for at in node.subscripts}
        single = [at for at in subscripts if isinstance(at, Expression) and variables_of(at).isdisjoint(_AXES)]
        sizes = recorder.written_since(0).intersection(recorder.facts.data_sizes)
        self._choice.not_affine = len(sizes) + len(single)
        if not eligible or not self._choice.not_affine:
            return
        inputs = _inputs(recorder)
        found = [inputs[key] for key in sizes]
        found += [_inputs_of(postorder([at]), inputs) for at in single]
        self._choice.in_bounds.update(*(names for names in found if names <= eligible))

    def finish(self) -> tuple[tuple[ImplicitParameter, ...], ImplicitArrays | None]:
        """The parameters, and what gives their arrays. A copy that nothing reads is left out."""
        used = {key for operation in self._recorder.operations for key in operation.reads}
        sources = {each: x for each, x in self._sources.items() if isinstance(x, Place) or each.array in used}
        for parameter in self._sources.keys() - sources.keys():
            del self._arguments.arrays[parameter.name], self._arguments.buffers[parameter.name]
        return tuple(sources), ImplicitArrays(list(sources.values())) if sources else None


def _inputs(recorder: Recorder) -> defaultdict[str, set[str]]:
    """By storage, the names of the arrays and scalars among the arguments that go into it."""
    inputs = defaultdict(set, {key: {key} for key, storage in recorder.storage.items() if storage.is_argument})
    has_grown = True
    while has_grown:  # A loop reads what its later statements write.
        has_grown = False
        for operation in recorder.operations:
            names = _inputs_of(operation.nodes, inputs)
            has_grown |= not names <= inputs[operation.target.array]
            inputs[operation.target.array] |= names
    return inputs


def _inputs_of(nodes: Sequence[Expression], inputs: defaultdict[str, set[str]]) -> set[str]:
    scalars = {node.name for node in nodes if isinstance(node, Scalar)}
    return scalars.union(*(inputs[node.array] for node in nodes if isinstance(node, Element)))
