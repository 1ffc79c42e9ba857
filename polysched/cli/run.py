"""`run`: call a schedule's kernels, and print, save or check what they give."""

import io
import sys
import warnings
import zipfile
from argparse import Namespace
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from polysched.checking.comparison import leaves
from polysched.checking.samples import copied_arguments, sample_arguments
from polysched.cli.files import load_source, write_output
from polysched.cli.inputs import Inputs, read_inputs
from polysched.cli.show import print_notes
from polysched.errors import ArgumentError
from polysched.model.dtypes import BFLOAT16, NAMES
from polysched.model.index import Index
from polysched.model.signature import ArrayParameter, ScalarParameter, SizeParameter
from polysched.runtime.argument_parts import with_parts
from polysched.runtime.binding import as_arguments
from polysched.testing import assert_agrees
from polysched.testing.sweep import Case, settle, spell
from polysched.views.html import counted

USUAL_SIZE = 64


def run(options: Namespace) -> int:
    inputs = read_inputs(load_source(options.source), options)
    schedule, state = inputs.schedule, inputs.schedule._state
    print_notes(schedule)
    data = {name: value for name, value in inputs.given.items() if not isinstance(value, str)}
    fixed = _fixed_sizes(inputs, data, dict(options.size))
    sizes = settle(state, fixed, USUAL_SIZE)
    names = [parameter.name for parameter in state.signature.parameters]
    made = sample_arguments(schedule._source, state.sizes.complete(sizes), {}, options.seed)
    values = [data.get(name, value) for name, value in zip(names, made, strict=True)]

    module, used = schedule.compile(target=options.target), copied_arguments(values)
    result = with_parts(state.signature, as_arguments(state.signature, used), lambda: module._call(*used))
    outputs = {
        parameter.name: value
        for parameter, value in zip(state.signature.parameters, used, strict=True)
        if isinstance(parameter, ArrayParameter) and parameter.array in module.executable.written
    }
    parts = leaves("returned" if "result" in outputs else "result", result)
    outputs |= {name: part for name, part in parts if isinstance(part, np.ndarray | np.generic | int | float | complex)}
    print(f"{inputs.program.name} ran on {module.target}{f' at {spell(sizes)}' if sizes else ''}")
    for name, value in outputs.items():
        array = np.asarray(value)
        print(f"{name}: {NAMES.get(array.dtype, array.dtype)}[{', '.join(map(str, array.shape))}]")
        print(np.array2string(array, max_line_width=100, precision=4, threshold=36))
    if options.traffic:
        traffic = module.traffic(*as_arguments(state.signature, copied_arguments(values)))
        print("traffic:", *(f"  {f.name}: {getattr(traffic, f.name)}" for f in fields(traffic) if f.repr), sep="\n")
    if options.output is not None:
        write_output(options.output, _archive(outputs), [options.source, *options.values])
    if not options.check:
        return 0
    has_files = any(isinstance(value, np.ndarray) for value in data.values())
    return _check(inputs, options, values, None if has_files else fixed)


def _fixed_sizes(inputs: Inputs, data: dict[str, Any], named: Case) -> Case:
    """The sizes that were named, and those that the values imply."""
    state, sizes = inputs.schedule._source, dict(named)
    for parameter in state.signature.parameters:
        value = data.get(parameter.name)
        found: list[tuple[Index, int]] = []
        if isinstance(parameter, ArrayParameter) and isinstance(value, np.ndarray):
            found += zip(state.arrays[parameter.array].shape, value.shape, strict=False)
        elif isinstance(parameter, SizeParameter) and isinstance(value, int):
            found.append((parameter.value, value))
        for extent, number in found:
            if isinstance(symbol := extent.atom, str) and sizes.setdefault(symbol, number) != number:
                raise ArgumentError(f"{parameter.name} has {symbol} = {number}, but {symbol} is {sizes[symbol]}")
    return sizes


def _check(inputs: Inputs, options: Namespace, values: list[Any], fixed: Case | None) -> int:
    """Compare on the values that ran, and unless `fixed` is None, also at the sizes that it leaves open."""
    compare = partial(assert_agrees, inputs.schedule, inputs.function, target=options.target)
    named = zip(inputs.schedule._source.signature.parameters, values, strict=True)
    scalars = {parameter.name: value for parameter, value in named if isinstance(parameter, ScalarParameter)}
    try:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            cases = compare(arguments=as_arguments(inputs.schedule._source.signature, values))
            if fixed is not None and len(fixed) < len(cases[0]):
                cases += compare(sizes=fixed, scalars=scalars, seed=options.seed)
    except ArgumentError as error:
        error.add_note("On the command line, give arrays as .npy files and sizes with --size.")
        raise
    except AssertionError as difference:
        sys.stdout.flush()
        print(f"polysched: {difference}", file=sys.stderr)
        return 1
    for warning in caught or ():
        print(f"note: {warning.message}", file=sys.stderr)
    against = "the interpreter" if inputs.function is None else "the function"
    print(f"agrees with {against} in {counted(len(cases), 'run')}")
    return 0


def _archive(outputs: dict[str, Any]) -> bytes:
    """As `np.savez` writes it, which would take an array called `file` for its own parameter."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, value in outputs.items():
            array = np.asarray(value)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array.astype(np.float32) if array.dtype == BFLOAT16 else array)
    return data.getvalue()
