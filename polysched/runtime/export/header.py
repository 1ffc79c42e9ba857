"""A C header with a function that launches a program's kernels through the CUDA driver."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import ClassVar

from polysched.codegen.executable import Argument, Executable, KernelFunction
from polysched.lower.buffer_reuse import assign_buffers
from polysched.lower.ir import For
from polysched.model.arrays import VECTOR_BYTES, Array
from polysched.model.dtypes import HALVES, INT32, NAMES, is_complex
from polysched.model.expressions import IndexValue, Scalar
from polysched.model.index import ZERO, Index, factors, index, maximum
from polysched.model.signature import (
    ArrayResult,
    ConstantParameter,
    Result,
    Results,
    ScalarParameter,
    SizeParameter,
    SizeResult,
)
from polysched.model.sizes import Headroom, Requirement
from polysched.model.statements import TensorMap
from polysched.runtime.export.implicit_arrays import ArrayFile
from polysched.runtime.export.launcher import MARK, LauncherPrinter, has_maps, indented, support
from polysched.runtime.export.scalar_checks import C_NAMES, c_type, in_c, is_spelled_in_c

_ALIGNMENT = 256
# Which temporaries share a buffer is decided for this value of every symbol. It holds them at any other too.
_USUAL_SIZE = 1024


def header(executable: Executable, stem: str, files: Mapping[str, ArrayFile]) -> str:
    return "\n".join(_HeaderPrinter(executable).text(stem, files)) + "\n"


def _cuts(result: Result) -> Iterator[tuple[Result, ...]]:
    """Each result whose shape comes from data, followed by its extents."""
    if isinstance(result, Results):
        if result.kind == "cut":
            yield result.items
        for item in result.items:
            yield from _cuts(item)


class _HeaderPrinter(LauncherPrinter):
    FORMS: ClassVar[Mapping[str, str]] = {
        **{name: f"polysched_{name}({{}}, {{}})" for name in ("div", "mod", "min", "max")},
        "select": "({} ? {} : {})",
        "not": "(!{})",
        "and": "({} && {})",
        "or": "({} || {})",
    }
    RESERVED = (
        *("module", "stream", "workspace", "fault", "status", "kernels", "parameters", "shape", "passed", "size_t"),
        *("CUresult", "CUmodule", "CUstream", "CUfunction", "CUdeviceptr", "cuModuleGetFunction"),
        *(f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *(f"polysched_{name}" for name in ("div", "mod", "min", "max", "start", "map", "complex64", "complex128")),
        *C_NAMES,
    )

    def text(self, stem: str, files: Mapping[str, ArrayFile]) -> Iterator[str]:
        executable, sizes = self.executable, self.executable.sizes
        arrays = [array for array in executable.arrays.values() if array.role != "temporary"]
        scalars = [p for p in executable.signature.parameters if isinstance(p, ScalarParameter)]
        parameters = [f"CUdeviceptr {self.names.of('array', array.name)}" for array in arrays]
        parameters += [f"{c_type(p.dtype)} {self.names.of('scalar', p.name)}" for p in scalars]
        symbols = [f"int64_t {self.names.of('index', name)}" for name in sizes.symbols]
        derived = self.derived_sizes() + [f"(void){self.names.of('index', name)};" for name in sizes.names]
        offsets, total = self._workspace()
        extras = ["CUdeviceptr workspace"] * bool(offsets) + ["CUdeviceptr fault"] * bool(executable.faults)

        yield f"// {MARK} It launches the kernels of {stem}.cu, and needs only the CUDA driver."
        yield from (f"#ifndef POLYSCHED_{stem}_H", f"#define POLYSCHED_{stem}_H", "")
        checks = list(filter(is_spelled_in_c, sizes.checks))
        yield from ["#include <math.h>"] * bool(checks)
        yield support("support.h")
        if any(is_complex(p.dtype) for p in scalars):
            yield support("complex.h")
        if has_maps(executable):
            yield support("tensor_maps.h")
        if offsets:
            yield f"static inline size_t {stem}_workspace_bytes({', '.join(symbols) or 'void'}) {{"
            yield from indented([*derived, f"return (size_t)({self.spell(total)});"], 2)
            yield from ("}", "")
        if executable.faults:
            yield f"static inline const char *{stem}_fault(int32_t number) {{"
            messages = ", ".join(map(_quoted, executable.faults))
            yield f"  static const char *const messages[] = {{{messages}}};"
            yield f"  return number > 0 && number <= {len(executable.faults)} ? messages[number - 1] : NULL;"
            yield from ("}", "")
        yield from self._remarks(stem, arrays, scalars, bool(offsets))
        for array, file in files.items():
            yield f"// {self.names.of('array', array)} points to byte {file.offset} of {file.name}, on the device."
        yield f"static inline CUresult {stem}_launch("
        yield f"    {', '.join(['CUmodule module', 'CUstream stream', *parameters, *symbols, *extras])}) {{"
        yield from indented([*derived, *self.requirements(), *self._alignments(arrays)], 2)
        yield from indented(in_c(checks, self._leaf, self.require), 2)
        yield from indented([*self._prologue(scalars, offsets), *self.lines(executable.host), "return status;"], 2)
        yield from ("}", "", "#endif")

    def define(self, variable: str, value: str) -> str:
        return f"const int64_t {variable} = {value};"

    def condition(self, need: Requirement) -> str:
        """A bound that guards against overflow must not overflow itself, so it is computed in floating point."""
        if not isinstance(need, Headroom):
            return super().condition(need)
        terms = [
            " * ".join([f"{factor}.0L", *(self.spell(index(part)) for part in factors(atom))])
            for atom, factor in need.magnitude.terms
        ]
        return f"{' + '.join([*terms, f'{need.magnitude.constant}.0L'])} < {need.limit + 1}.0L"

    def require(self, condition: str, message: str) -> str:
        return f"if (!({condition})) return CUDA_ERROR_INVALID_VALUE;  // {_quoted(message)}"

    def loop(self, node: For, variable: str, body: list[str]) -> list[str]:
        first, last = self.spell(node.first), self.spell(node.last)
        head = f"for (int64_t {variable} = {first}; {variable} <= {last}; {variable} += {node.step}) {{"
        return [head, *indented(body, 2), "}"]

    def branch(self, condition: str, then: list[str], otherwise: list[str]) -> list[str]:
        rest = ["} else {", *indented(otherwise, 2)] if otherwise else []
        return [f"if ({condition}) {{", *indented(then, 2), *rest, "}"]

    def leave(self, array: str, position: str, is_polled: bool) -> list[str]:
        reads = [f"cuMemcpyDtoHAsync(&_going, {array} + (CUdeviceptr)({position}), 1, stream)"]
        reads += ["cuMemcpyDtoHAsync(&_fault, fault, 4, stream)"] * is_polled
        body = [f"if ((status = {call})) return status;" for call in (*reads, "cuStreamSynchronize(stream)")]
        return [
            "{",
            *indented(["uint8_t _going;", "int32_t _fault = 0;", *body, "if (!_going || _fault) break;"], 2),
            "}",
        ]

    def launch(self, kernel: KernelFunction, shape: list[str], values: list[str]) -> list[str]:
        pairs = list(zip(kernel.arguments, values, strict=True))[len(kernel.maps) :]
        fields = " ".join(f"{_argument_type(a)} p{n};" for n, (a, _) in enumerate(pairs))
        narrow = [value for a, value in pairs if a.kind == "index" and a.dtype == INT32]
        passed = ", ".join(f"({_argument_type(a)})({value})" if a.kind == "index" else value for a, value in pairs)
        addresses = [*(f"&_map{n}" for n in range(len(kernel.maps))), *(f"&passed.p{n}" for n in range(len(pairs)))]
        number = self.executable.kernels.index(kernel)
        body = [
            *(f"if ((int32_t)({value}) != {value}) return CUDA_ERROR_INVALID_VALUE;" for value in narrow),
            *(line for n, one in enumerate(kernel.maps) for line in self._encoded(f"_map{n}", one, values[n])),
            *([f"struct {{ {fields} }} passed = {{{passed}}};"] if pairs else []),
            f"void *parameters[] = {{{', '.join(addresses) or 'NULL'}}};",
            f"const int64_t shape[] = {{{', '.join(shape)}}};",
            f"status = polysched_start(kernels[{number}], shape, {kernel.dynamic_bytes}, stream, parameters);",
            "if (status) return status;",
        ]
        return ["{", *indented(body, 2), "}"]

    def _encoded(self, name: str, tensor_map: TensorMap, address: str) -> list[str]:
        dtype, extents, strides = self.map_layout(tensor_map)
        layout = ", ".join([*extents, *strides, *map(str, tensor_map.box)])
        call = f"polysched_map(&{name}, {dtype}, {address}, {len(extents)}, {name}_layout)"
        return [
            f"CUtensorMap {name} __attribute__((aligned(128)));",
            f"const int64_t {name}_layout[] = {{{layout}}};",
            f"if ((status = {call})) return status;",
        ]

    def _leaf(self, node: Scalar | IndexValue) -> str:
        return self.names.of("scalar", node.name) if isinstance(node, Scalar) else self.spell(node.value)

    def _part(self, result: Result) -> str:
        if isinstance(result, SizeResult):
            return self.spell(result.value)
        assert isinstance(result, ArrayResult)
        return "*" * result.scalar + self.names.of("array", result.array)

    def _remarks(self, stem: str, arrays: list[Array], scalars: list[ScalarParameter], works: bool) -> Iterator[str]:
        executable = self.executable
        yield f"// Queues the program on `stream`. `module` holds {stem}.cu, compiled as C++17 for"
        which = "a" if has_maps(executable) else " or later"
        yield f"// sm_{executable.device.architecture}{which}. Strides are in elements."
        if executable.reads_flags:
            yield "// It waits for `stream` in each iteration of a loop that data ends."
        for array in arrays:
            use = "result" if array.role == "result" else "written" if array.name in executable.written else "read"
            shape, strides = (", ".join(map(self.spell, part)) for part in (array.shape, array.strides))
            apart = "" if use == "read" or array.overlap else ", shares no memory with another"
            layout = f"{NAMES[array.dtype]}[{shape}], strides ({strides})"
            yield f"//   {self.names.of('array', array.name)}: {layout}, {use}{apart}"
        for array_result, *lengths in _cuts(executable.signature.result):
            extents = ", ".join(map(self._part, lengths))
            yield f"//   Of {self._part(array_result)}, the function returns the corner of shape [{extents}]"
        for scalar in (scalar for scalar in scalars if scalar.dtype in HALVES):
            yield f"//   {self.names.of('scalar', scalar.name)}: the bits of an {NAMES[scalar.dtype]}"
        if works:
            yield f"//   workspace: {stem}_workspace_bytes() of device memory, aligned to {_ALIGNMENT}"
        if executable.faults:
            yield f"//   fault: a zeroed int32_t on the device. After the run, {stem}_fault() explains any other value"
        for p in executable.signature.parameters:
            if isinstance(p, ConstantParameter) or (isinstance(p, SizeParameter) and p.value.is_constant):
                yield f"// It is specialised on {_quoted(f'{p.name} = {p.value!r}')}"
        for check in executable.sizes.checks:
            if not is_spelled_in_c(check):
                yield f"// The caller must rule out the scalars for which {_quoted(check.message)}"

    def _alignments(self, arrays: list[Array]) -> Iterator[str]:
        for array in arrays:
            misplaced = f"{self.names.of('array', array.name)} % {VECTOR_BYTES} != {array.misalignment}"
            yield f"if ({misplaced} && {self.spell(array.size)} != 0) return CUDA_ERROR_MISALIGNED_ADDRESS;"

    def _prologue(self, scalars: list[ScalarParameter], offsets: Mapping[str, Index]) -> Iterator[str]:
        kernels = self.executable.kernels
        yield " ".join(f"(void){x};" for x in ["module", "stream", *(self.names.of("scalar", p.name) for p in scalars)])
        if offsets:
            yield f"if (workspace % {_ALIGNMENT}) return CUDA_ERROR_MISALIGNED_ADDRESS;"
        for name, offset in offsets.items():
            yield f"const CUdeviceptr {self.names.of('array', name)} = workspace + (CUdeviceptr)({self.spell(offset)});"
        yield "CUresult status = CUDA_SUCCESS;"
        if kernels:
            yield f"CUfunction kernels[{len(kernels)}];"
        for number, kernel in enumerate(kernels):
            yield f'if ((status = cuModuleGetFunction(&kernels[{number}], module, "{kernel.name}"))) return status;'

    def _workspace(self) -> tuple[dict[str, Index], Index]:
        """Where each temporary starts, and where the last ends."""
        executable = self.executable
        nbytes = {name: _bytes(array) for name, array in executable.arrays.items() if array.role == "temporary"}
        usual = dict.fromkeys(executable.sizes.symbols, _USUAL_SIZE)
        estimates = {name: executable.sizes.expand(size).evaluate(usual) for name, size in nbytes.items()}
        owners = assign_buffers(estimates, executable.lifetimes)
        sharing = defaultdict[str, list[str]](list)
        for name in nbytes:
            sharing[owners.get(name, name)].append(name)
        offsets, end = dict[str, Index](), ZERO
        for names in sharing.values():
            offsets |= dict.fromkeys(names, end)
            end += (maximum(0, *map(nbytes.__getitem__, names)) + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        return offsets, end


def _bytes(array: Array) -> Index:
    return (array.address([extent - 1 for extent in array.shape]) + index(1)) * array.dtype.itemsize


def _argument_type(argument: Argument) -> str:
    return "CUdeviceptr" if argument.kind in ("array", "fault") else c_type(argument.dtype)


def _quoted(text: str) -> str:
    """A C string, which is also safe at the end of a comment. A question mark could start a trigraph."""
    return json.dumps(ascii(text)[1:-1]).replace("?", "\\?")
