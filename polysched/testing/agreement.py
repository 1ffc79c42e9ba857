"""Run a schedule beside a reference, and say where they first differ."""

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from polysched.checking.comparison import Outcome, Tolerance, difference, outcome
from polysched.checking.rounding import tolerances
from polysched.checking.samples import copied_arguments, sample_arguments
from polysched.errors import ArgumentError, DataError, Error
from polysched.jitted.function import Jitted
from polysched.model.dtypes import FLOAT32, HALVES
from polysched.model.state import State
from polysched.runtime.argument_parts import with_parts
from polysched.runtime.binding import as_arguments, bind, in_order
from polysched.schedule import Schedule
from polysched.testing.interpreter import interpret_in_order, interpret_wide
from polysched.testing.sweep import Case, Wanted, spell, sweep

# The work past which the sweep leaves a case out, against a function and against the interpreter.
MOST_WORK, MOST_INTERPRETED = 2**21, 2**17

Function = Callable[..., Any]


def assert_agrees(
    schedule: Schedule,
    function: Function | None = None,
    *,
    sizes: Wanted | None = None,
    scalars: Mapping[str, Any] | None = None,
    arguments: Sequence[Any] | None = None,
    prepare: Callable[..., object] | None = None,
    target: str = "sim",
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
) -> list[Case]:
    """Check that the schedule's kernels return, and leave in their arguments, what `function` does.

    Without a function the reference is `interpret`, on the statements as they were before any step. The arguments
    are random, at the sizes where the schedule's tiles break, except that `sizes` and `scalars` give values by name,
    and `prepare(*arguments)` may change the arrays in place. Or they are copies of `arguments`.

    Returns the sizes that were compared. Raises `AssertionError` with the first element that differs.
    """
    __tracebackhide__ = True
    if not isinstance(schedule, Schedule):
        raise ArgumentError(
            f"assert_agrees takes a Schedule, such as program.auto(), not a value of type {type(schedule).__name__}"
        )
    for name, callee in ("function", function), ("prepare", prepare):
        if callee is not None and not callable(callee):
            raise ArgumentError(f"{name} must be callable, not a value of type {type(callee).__name__}", argument=name)
    if arguments is not None and (sizes is not None or scalars is not None or not isinstance(arguments, tuple | list)):
        raise ArgumentError(
            "arguments is one tuple of values, and takes the place of sizes and scalars", argument="arguments"
        )
    source, module = schedule._source, schedule.compile(target=target)
    reference = (
        _with_trees(source, partial(interpret_in_order, source))
        if function is None
        else partial(_on_values, _positional(function, source), source)
    )
    widened = _with_trees(source, partial(interpret_wide, source)) if function is None else partial(_widened, reference)
    against = "the interpreter" if function is None else "its function"
    if arguments is None:
        most = MOST_INTERPRETED if function is None else MOST_WORK
        cases, left = sweep(source, schedule._running_on(target)._state, {} if sizes is None else sizes, most)
        if left:
            warnings.warn(
                f"{source.signature.name} is not compared at {len(left)} of the sizes where its tiles end, such as "
                f"{spell(left[0])}, which are too much work. To run them, give every size in sizes=.",
                stacklevel=2,
            )
    else:
        arguments = in_order(source.signature, tuple(arguments), {})
        binding = bind(module.executable, arguments)
        if any(buffer.on_device for buffer in binding.buffers.values()):
            raise ArgumentError("assert_agrees compares NumPy arrays, not those on a GPU", argument="arguments")
        cases = [{symbol: binding.sizes[symbol] for symbol in source.sizes.symbols}]

    def rerun(values: Sequence[Any], wide: bool) -> Outcome | None:
        try:
            return outcome(widened if wide else reference, source, values)
        except (ArithmeticError, IndexError, TypeError, ValueError):
            return None  # These values are outside the function's domain, so they excuse no difference.

    compared = []
    for case in cases:
        at = f" at {spell(case)}" if case else ""
        if arguments is None:
            values = sample_arguments(source, schedule._state.sizes.complete(case), scalars or {}, seed)
        else:
            values = copied_arguments(arguments)
        if prepare is not None:
            prepare(*as_arguments(source.signature, values))
        try:
            expected = outcome(reference, source, values)
        except (ArithmeticError, IndexError, ValueError) as error:
            if isinstance(error, Error) and not isinstance(error, DataError):
                raise
            if 0 in case.values() and any(all(other.values()) for other in cases):
                continue  # Many functions mean nothing on an empty array.
            raise ArgumentError(
                f"the reference raised {type(error).__name__}{at}: {error}. "
                "Make the data suit it with prepare=, or choose sizes="
            ) from error
        try:
            found = outcome(_with_trees(source, module._call), source, values)
        except Error as error:
            error.add_note(f"It came from the kernels of {source.signature.name}{at}.")
            raise
        given = [] if rtol is None and atol is None else [Tolerance(rtol or 0, atol or 0, {}, by_dtype=False)]
        with np.errstate(all="ignore"):
            for tolerance in given or tolerances(source, schedule._state, values, expected, rerun):
                if not (problem := difference(found, expected, tolerance)):
                    break
        if problem:
            raise AssertionError(f"{source.signature.name} differs from {against}{at}:\n  {problem}")
        compared.append(case)
    return compared


def _with_trees(source: State, callee: Function) -> Function:
    """The same callee, which takes one value for each parameter. If it changes containers, they join its result."""

    def call(*values: Any) -> Any:
        arguments = as_arguments(source.signature, values)
        result = with_parts(source.signature, arguments, lambda: callee(*values))
        return (result, arguments) if source.signature.changed else result

    return call


def _on_values(function: Function, source: State, *values: Any) -> Any:
    """Call it with one value for each parameter. What it writes outside itself goes to the values, and is undone."""
    signature = source.signature
    real: Sequence[Any] = signature.implicit() if signature.implicit else ()
    first = len(values) - len(real)
    arrays = zip(signature.parameters[first:], values[first:], real, strict=True)
    written = [(ours, its, its.copy()) for p, ours, its in arrays if getattr(p, "array", None) in source.written]
    try:
        result = function(*(arguments := as_arguments(signature, values)))
        result = (result, arguments) if signature.changed else result
        return copy.deepcopy(result) if written else result
    finally:
        for ours, its, _ in written:
            ours[...] = its
        for _, its, before in written:
            its[...] = before


def _positional(function: Function, source: State) -> Function:
    """The function, to be called with each of the program's arguments by position."""
    while isinstance(function, Jitted):  # It would only be compared with another schedule.
        function = function._function
    names = [name for name, _ in source.signature.arguments]
    if isinstance(function, np.ufunc):
        return function
    try:
        declared = inspect.signature(function).parameters
    except ValueError:  # Older NumPy gives no signature for a function in C, nor for a partial of one.
        return function
    # A name that is at another place in the function's own list was given as a keyword.
    places = [name for name, each in declared.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    named = (n for n, name in enumerate(names) if name in declared and places[n : n + 1] != [name])
    rest = any(each.kind == each.VAR_POSITIONAL for each in declared.values())
    count = min(next(named, len(names)), len(names) if rest else len(places))

    def call(*values: Any) -> Any:
        return function(*values[:count], **dict(zip(names[count:], values[count:], strict=True)))

    try:
        inspect.signature(function).bind(*names[:count], **dict.fromkeys(names[count:]))
    except TypeError as error:
        raise ArgumentError(f"the function cannot take ({', '.join(names)}): {error}", argument="function") from None
    return call


def _widened(function: Function, *values: Any) -> Any:
    """Call the function with halves as float32, and round what it writes to them."""
    wide = {id(v): v.astype(FLOAT32) for v in values if isinstance(v, np.ndarray | np.generic) and v.dtype in HALVES}
    result = function(*(wide.get(id(value), value) for value in values))
    for value in values:
        if id(value) in wide and value.flags.writeable:
            value[...] = wide[id(value)]
    return result
