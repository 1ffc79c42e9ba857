"""All of a call that does not depend on addresses or floats, worked out once: what to allocate, launch and return.

A call's *slots* are the values that kernels take. First comes one for each parameter (an array's is its address), then
the address of each allocation, then that of the fault word, and last whatever `CallPlan.finish` adds.
"""

from __future__ import annotations

import copy
import math
import pickle
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polysched.analysis.evaluation import run_checks
from polysched.arguments.buffers import Buffer
from polysched.arguments.trees import map_leaves
from polysched.codegen.executable import Argument, Executable, GoesOn, KernelFunction, Launch, Stretch
from polysched.errors import DeviceLimit
from polysched.lower.buffer_reuse import assign_buffers
from polysched.model.device import Device
from polysched.model.dtypes import HALVES
from polysched.model.signature import ArrayParameter, ConstantParameter, ScalarParameter
from polysched.runtime.array_libraries import exported, is_foreign, like, mark_written
from polysched.runtime.binding import bind, is_float_constant, layout_of
from polysched.runtime.call_cache import is_keyed_by_value
from polysched.runtime.realignment import Move, in_the_original
from polysched.runtime.results import Getter, result_getter, result_layouts
from polysched.runtime.tensor_maps import MAP_BYTES, TensorMapLayout

Triple = tuple[int, int, int]
# So many parts of a program are kept for the next iteration, and for the next call.
_MOST_PARTS = 256


@dataclass(frozen=True)
class ArraySlot:
    """An array, and the position of its slot. The buffer's address is not this call's."""

    name: str
    position: int
    buffer: Buffer
    written: bool

    def at(self, address: int) -> Buffer:
        old = self.buffer
        return Buffer(address, old.dtype, old.shape, old.strides, old.writeable, old.on_device)


@dataclass(frozen=True)
class Allocation(ArraySlot):
    nbytes: int
    is_result: bool

    @property
    def on_host(self) -> Callable[[], NDArray[Any]]:
        """What makes a NumPy array with this layout, not initialised."""
        buffer = self.buffer
        if not buffer.size or buffer.is_in_c_order:
            return partial(np.empty, buffer.shape, buffer.dtype)
        make: Callable[..., NDArray[Any]] = np.ndarray
        return partial(make, buffer.shape, buffer.dtype, None, 0, buffer.strides)


class PlannedLaunch(NamedTuple):
    """`slots` holds the position of each of the kernel's arguments."""

    kernel: KernelFunction
    grid: Triple
    block: Triple
    slots: tuple[int, ...]


class CallPlan:
    """Making one checks everything that can be checked, so that no error comes after a write."""

    def __init__(self, executable: Executable, values: Sequence[object]) -> None:
        binding, parameters = bind(executable, values), executable.signature.parameters
        self.executable = executable
        # What carries out its calls, from the first on. See `Module`.
        self.run: Callable[[CallPlan, Sequence[object], list[Any]], Any] | None = None
        self.reusable = all(
            is_keyed_by_value(value) or is_float_constant(parameter)
            for parameter, value in zip(parameters, values, strict=True)
            if isinstance(parameter, ConstantParameter)
        )
        positions = {p.array: n for n, p in enumerate(parameters) if isinstance(p, ArrayParameter)}
        self.arguments = [
            ArraySlot(name, positions[name], binding.needed.get(name, buffer), name in executable.written)
            for name, buffer in binding.buffers.items()
        ]
        self.moves = {
            one.name: Move(
                one.position, binding.buffers[one.name], one.buffer, executable.arrays[one.name].storage, one.written
            )
            for one in self.arguments
            if one.name in binding.needed
        }
        self.on_host = [operand for operand in self.arguments if not operand.buffer.on_device]
        self.on_device = [operand for operand in self.arguments if operand.buffer.on_device]
        self.foreign = [operand for operand in self.arguments if is_foreign(values[operand.position])]
        self.foreign_on_device = [operand for operand in self.foreign if operand.buffer.on_device]
        # What a call on a GPU copies into memory of its own.
        self.staged = self.on_host + [operand for operand in self.on_device if operand.name in self.moves]
        self.returns_to_host = not self.on_device or any(operand.written for operand in self.staged)
        self.allocations, reusing = _allocations(executable, len(values), binding.sizes)
        self.operands = {operand.name: operand for operand in (*self.arguments, *self.allocations, *reusing)}

        self.tensor_maps = {
            one: TensorMapLayout.of(one, layout_of(executable.arrays[one.array], binding.sizes))
            for kernel in executable.kernels
            for one in kernel.maps
        }

        self._fault = len(values) + len(self.allocations)
        self._scalars = {p.name: n for n, p in enumerate(parameters) if isinstance(p, ScalarParameter)}
        arguments = [argument for kernel in executable.kernels for argument in kernel.arguments]
        self._unpacked = list(dict.fromkeys((a.source, a.dtype, a.part) for a in arguments if _has_no_format(a)))
        self._integers: dict[int, int] = {}
        self._sizes = binding.sizes
        self._parts: dict[Hashable, CallPlan] = {}
        self._part_variables: dict[Hashable, list[str]] = {}
        self._passed: bytes | None = None  # The scalars of the last call that passed the program's checks.
        self.launches = list(self._launches(executable.launches(binding.sizes)))
        layouts = result_layouts(executable.signature.result, executable.arrays, binding.sizes)
        for view in layouts:
            if (move := self.moves.get(view.array)) and move.given.is_packed and view.shape is not None:
                layouts[view] = in_the_original(view.array, layouts[view], move)
        self.has_strided_result = not all(layout.is_in_c_order for layout in layouts.values())
        # Takes the call's values, followed by the array made for each allocation.
        positions = {name: operand.position for name, operand in self.operands.items()}
        result = result_getter(executable.signature.result, binding.sizes, layouts, positions)
        self.result = self._for_other_libraries(result) if self.foreign else result

    @cached_property
    def moves_for_native_loops(self) -> list[Move]:
        unsuited = {move.storage for move in self.moves.values() if not move.suits_the_host}
        return [move for move in self.moves.values() if move.storage in unsuited]

    def finish(self, slots: list[Any]) -> None:
        """Add the bits of half-precision scalars, the parts of complex ones, and the launches' integers.

        Raises `DataError` if Python would raise for these scalars, as for `1.0 / alpha` at zero.
        """
        if self.executable.sizes.checks:
            self._check(slots)
        for name, dtype, part in self._unpacked:
            value = slots[self._scalars[name]]
            slots.append(getattr(value, part) if part else int(np.asarray(value).astype(dtype).view(np.uint16)))
        slots += self._integers

    def parts(self, slots: list[Any], goes_on: GoesOn) -> Iterator[tuple[CallPlan, list[Any]]]:
        """Plans whose launches make up the call, each with its slots. There are several only if data ends a host loop.

        The `launches` of the whole then hold one iteration of that loop.
        """
        if not self.executable.reads_flags:
            yield self, slots
            return
        shared = slots[: len(slots) - len(self._integers)]
        for stretch in self.executable.stretches(self._sizes, goes_on):
            part = self._part(stretch)
            yield part, [*shared, *part._integers]

    def _part(self, stretch: Stretch) -> CallPlan:
        """Iterations that launch the same get the same plan, and so a long one becomes a graph."""
        nodes = tuple(map(id, stretch.nodes))
        if nodes not in self._part_variables:
            self._part_variables[nodes] = sorted(self.executable.variables_of(stretch.nodes) & stretch.values.keys())
        key = nodes, *map(stretch.values.__getitem__, self._part_variables[nodes])
        if (part := self._parts.get(key)) is None:
            part = copy.copy(self)
            part._integers, part._parts = {}, {}
            part.launches = list(part._launches(self.executable.launches(stretch.values, stretch.nodes)))
            if len(self._parts) < _MOST_PARTS:
                self._parts[key] = part
        return part

    def _check(self, slots: Sequence[Any]) -> None:
        scalars = {name: slots[position] for name, position in self._scalars.items()}
        # Pickled, 0.0 differs from -0.0, and a NaN is equal to itself.
        if (given := pickle.dumps(scalars)) != self._passed:
            run_checks(self.executable.sizes.checks, scalars, self._sizes)
            self._passed = given

    def fingerprint(self, slots: Sequence[Any]) -> bytes:
        """The addresses and scalars that the kernels take. Calls of this plan that agree in them launch the same."""
        layout, positions = self._addresses_and_scalars
        return layout.pack(*[slots[n] for n in positions])

    @cached_property
    def formats(self) -> dict[str, str]:
        return {kernel.name: parameter_format(kernel) for kernel in self.executable.kernels}

    @cached_property
    def _addresses_and_scalars(self) -> tuple[struct.Struct, list[int]]:
        codes = {
            slot: code
            for kernel in self.executable.kernels
            for argument, code in zip(kernel.arguments, parameter_format(kernel), strict=True)
            if (slot := self._slot(argument)) is not None
        }
        return struct.Struct("".join(codes.values())), list(codes)

    def _launches(self, launches: Iterable[Launch]) -> Iterator[PlannedLaunch]:
        """A host loop may make very many launches, so what they have in common is worked out once."""
        kernels = {
            id(kernel): [(self._slot(a), a.source, 8 * a.dtype.itemsize) for a in kernel.arguments]
            for kernel in self.executable.kernels
        }
        shapes: dict[object, tuple[Triple, Triple]] = {}
        for kernel, grid, block, values in launches:
            if (shape := shapes.get((grid, block))) is None:
                shape = shapes[grid, block] = _triple(grid), _triple(block)
                _check_limits(f"kernel {kernel.name}", *shape, self.executable.device)
            slots = [
                self._integer(name, values[name], bits) if n is None else n for n, name, bits in kernels[id(kernel)]
            ]
            yield PlannedLaunch(kernel, *shape, tuple(slots))

    def _slot(self, argument: Argument) -> int | None:
        """None for a size or the value of a host loop, whose slot depends on the launch."""
        match argument.kind:
            case "array" | "map":
                return self.operands[argument.source].position
            case "fault":
                return self._fault
            case "scalar" if _has_no_format(argument):
                return self._fault + 1 + self._unpacked.index((argument.source, argument.dtype, argument.part))
            case "scalar":
                return self._scalars[argument.source]
        return None

    def _integer(self, name: str, value: int, bits: int) -> int:
        value = int(value)
        if (need := (~value if value < 0 else value).bit_length() + 1) > bits:
            raise DeviceLimit(f"{name} = {value}", "bits", need, bits)
        return self._integers.setdefault(value, self._fault + 1 + len(self._unpacked) + len(self._integers))

    def _for_other_libraries(self, result: Getter) -> Getter:
        """Results on the host go to the library of the first foreign argument. Those on a GPU are made in theirs."""
        written = [operand.position for operand in self.foreign if operand.written]
        made = [] if self.on_device else [one.position for one in self.allocations if one.is_result]
        example = self.foreign[0].position

        def converted(objects: Sequence[Any]) -> Any:
            for position in written:
                mark_written(objects[position])
            found = result([like(objects[example], one) if n in made else one for n, one in enumerate(objects)])
            return found if self.on_device else map_leaves(exported, found)

        return converted


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """The quickest way to the items at these positions. An `itemgetter` gives a tuple only if it has several."""
    return itemgetter(*positions) if len(positions) > 1 else lambda items: tuple(items[n] for n in positions)


def _has_no_format(argument: Argument) -> bool:
    """Whether it comes from a scalar that the `struct` module cannot pack."""
    return argument.kind == "scalar" and (argument.dtype in HALVES or bool(argument.part))


def parameter_format(kernel: KernelFunction) -> str:
    """How the `struct` module, and PyCUDA's copy of it, pack the kernel's slots. A map's is its array's address."""
    return "".join(
        "P" if a.kind in ("array", "fault", "map") else "H" if a.dtype in HALVES else a.dtype.char
        for a in kernel.arguments
    )


def parameter_codes(kernel: KernelFunction) -> list[str]:
    """The same for each parameter as the kernel declares it, with a whole tensor map in place of that address."""
    return [f"{MAP_BYTES}s"] * len(kernel.maps) + list(parameter_format(kernel)[len(kernel.maps) :])


def _allocations(
    executable: Executable, first: int, sizes: Mapping[str, int]
) -> tuple[list[Allocation], list[ArraySlot]]:
    """What a call allocates, in the slots from `first` on, and the temporaries that reuse one of those buffers."""
    buffers = {name: layout_of(array, sizes) for name, array in executable.arrays.items() if array.role != "argument"}
    nbytes = {name: buffer.bounds[1] for name, buffer in buffers.items()}
    reusing = {name: owner for name, owner in assign_buffers(nbytes, executable.lifetimes).items() if owner != name}
    positions, allocations = {}, []
    for position, name in enumerate((name for name in buffers if name not in reusing), first):
        positions[name], is_result = position, executable.arrays[name].role == "result"
        allocations.append(Allocation(name, position, buffers[name], True, nbytes[name], is_result))
    return allocations, [ArraySlot(name, positions[owner], buffers[name], True) for name, owner in reusing.items()]


def _triple(extents: tuple[int, ...]) -> Triple:
    x, y, z = (*extents, 1, 1, 1)[:3]
    return x, y, z


def _check_limits(subject: str, grid: Triple, block: Triple, device: Device) -> None:
    if math.prod(block) > device.threads_per_block:
        raise DeviceLimit(subject, "threads in a block", math.prod(block), device.threads_per_block)
    for what, extents, limits in ("threads", block, device.block_limits), ("blocks", grid, device.grid_limits):
        for axis, need, limit in zip("xyz", extents, limits, strict=True):
            if need > limit:
                raise DeviceLimit(subject, f"{what} along {axis}", need, limit)
