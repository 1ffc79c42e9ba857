"""From a Python function and its arguments to statements, arrays and a tree in source order."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from polysched.arguments.snapshots import detached
from polysched.errors import ArgumentError, Error, Unsupported
from polysched.frontend.assemble import Assembly
from polysched.frontend.limits import OverLimit
from polysched.frontend.numpy.result_orders import normalise_temporaries
from polysched.frontend.parameters import Arguments, BoundArguments, bind
from polysched.frontend.python.interpreter.evaluate import FAULTS, located
from polysched.frontend.python.interpreter.execute import Interpreter
from polysched.frontend.python.outside.guards import Guards
from polysched.frontend.results import describe_result, renamed
from polysched.frontend.tracing.facts import Facts, Specialise
from polysched.frontend.tracing.overflows import Unrolling
from polysched.frontend.tracing.recorder import Recorder
from polysched.model.signature import ArrayParameter, ConstantParameter, Parameter, Signature
from polysched.model.state import State
from polysched.polyhedra.context import budget


@dataclass(frozen=True)
class Traced:
    """`notes` says what the trace gave up: a size that stays specialised, or a loop that is unrolled.

    `examples` holds the value in this call of each size that is a symbol. `views` has the results that in Python are
    views of arrays from outside, for `sharing.with_views`. `guards` knows what was read from outside.
    """

    state: State
    notes: tuple[str, ...]
    examples: Mapping[str, int]
    views: Any = field(repr=False, compare=False)
    guards: Guards = field(repr=False, compare=False)


def trace(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    *,
    symbolic: frozenset[tuple[str, int | None]] = frozenset(),
    specs: bool = True,
) -> Traced:
    """Model `function(*args, **kwargs)`. No argument is read or written.

    With `specs`, a string such as "f32[M,1024]" stands for an array. Any other argument is an example. `symbolic`
    lists the example extents, as (parameter, axis), and the integers, as (parameter, None), that become symbols.
    """
    if not callable(function):
        raise ArgumentError(f"expected a function, not a value of type {type(function).__name__}")
    call = bind(function, args, kwargs)
    first = _fixing_sizes(function, call, symbolic, specs, unrolling := Unrolling())
    traced = first
    with suppress(Error):  # Unrolling is never the cause of a refusal.
        while overflows := unrolling.remaining(traced.state.statements.values()):
            if overflows <= unrolling.avoid:
                return first
            unrolling = Unrolling(unrolling.avoid | overflows)
            traced = _fixing_sizes(function, call, symbolic, specs, unrolling)
        return traced
    return first


def _fixing_sizes(
    function: Callable[..., Any],
    call: BoundArguments,
    symbolic: frozenset[tuple[str, int | None]],
    specs: bool,
    unrolling: Unrolling,
) -> Traced:
    """Trace until the function needs no more of the symbols to have their example values."""
    fixed = unrolling.symbols
    notes = [f"{name} stays fixed, because of an integer that only Python can compute" for name in sorted(fixed)]
    while True:
        arguments = Arguments(call, symbolic, specs, fixed)
        try:
            with budget("tracing"), np.errstate(all="ignore"):
                return _trace(function, call, arguments, notes, unrolling, may_alias=not specs)
        except Specialise as need:
            symbols, reason = need.symbols, need.reason
        except Error as error:
            if not arguments.examples or isinstance(error, OverLimit):
                raise
            # With every size fixed the function may yet trace, and if not, the message has the user's numbers.
            symbols = frozenset(arguments.examples)
            reason = error.construct.rstrip(",") if isinstance(error, Unsupported) else str(error)
        fixed |= symbols
        notes += [f"{name} stays fixed at {arguments.examples[name]}, because of {reason}" for name in sorted(symbols)]


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", None) or getattr(getattr(function, "func", None), "__name__", "function"))


def _trace(
    function: Callable[..., Any],
    call: BoundArguments,
    arguments: Arguments,
    notes: list[str],
    unrolling: Unrolling,
    may_alias: bool,
    aliases: Sequence[int] = (),
    force_int64: bool = False,
) -> Traced:
    """`aliases` are the positions of the arguments that the function also reaches from outside.

    For `force_int64`, see `Facts`.
    """
    given, names = list(call.values.values()), list(call.values)
    recorder = Recorder(Facts(arguments.sizes, arguments.examples))
    recorder.facts.force_int64, recorder.unrolling = force_int64, unrolling
    unrolling.predicted.clear()
    guards = Guards({position: given[position] for position in aliases})
    values = arguments.values(recorder)
    interpreter = Interpreter(recorder, guards, {id(given[position]): values[position] for position in aliases})
    keywords = dict(zip(names[call.positional :], values[call.positional :], strict=True))
    returned: list[str] = []
    try:
        guards.root(function, names)
        parameters = tuple(_guarded(parameter, guards) for parameter in arguments.parameters)
        value = interpreter.call(function, tuple(values[: call.positional]), keywords)
        value = interpreter.sandbox.boundary.unwrap_all(value)
        result = describe_result(recorder, value, returned)
    except (Unsupported, RecursionError, *FAULTS) as error:
        if recorder.facts.could_force_int64 and isinstance(error, Unsupported) and not isinstance(error, OverLimit):
            # An int of 128 bits is data, and so can bound no loop or slice.
            return _trace(function, call, arguments, notes, unrolling, may_alias, aliases, force_int64=True)
        code = getattr(inspect.unwrap(function), "__code__", None)
        file, line = (code.co_filename, code.co_firstlineno) if code else ("", 0)
        deep = isinstance(error, RecursionError)
        raise located(error, file, line, lambda: "nesting this deep" if deep else "this call") from error.__cause__
    written = {operation.target.array for operation in recorder.operations}
    sensitive = set(recorder.storage) if interpreter.sandbox.compares_identities else written | interpreter.compared
    positions = [n for n, each in enumerate(parameters) if isinstance(each, ArrayParameter) and each.array in sensitive]
    views = guards.finish(given, positions, value)
    if arguments.examples and any(guards.holds_memory_of(interpreter.subscripted.get(key)) for key in returned):
        raise Unsupported("a result that is a view of an array from outside")
    if clashes := guards.clashes(given):
        if may_alias and (more := sorted({position for position in clashes if guards.has_met(given[position])})):
            return _trace(function, call, arguments, notes, unrolling, may_alias, [*aliases, *more], force_int64)
        name = names[clashes[0]]
        problem = "shares memory with an array that the function reads from outside; pass that as an argument too"
        raise ArgumentError(f"{name} is written, but {problem}", argument=name)
    has_loops = any(operation.scope.loops for operation in recorder.operations)
    normalise_temporaries(recorder, returned)
    assembly = Assembly(recorder, arguments.checked_arrays(written, has_loops), returned, names)
    name = name_of(function)
    parameters = tuple(
        replace(each, reads=guards.reads_from(each.value)) if isinstance(each, ConstantParameter) else each
        for each in parameters
    )
    signature = Signature(name, parameters, renamed(result, assembly.names), tuple(call.defaults.items()))
    state = State(signature, recorder.facts.sizes, assembly.arrays, assembly.statements, assembly.tree)
    return Traced(state, tuple(dict.fromkeys([*notes, *recorder.notes])), dict(arguments.examples), views, guards)


def _guarded(parameter: Parameter, guards: Guards) -> Parameter:
    """The program keeps a copy of a constant, so that a module can tell when the original has changed."""
    if not isinstance(parameter, ConstantParameter):
        return parameter
    guards.contents(parameter.value)
    return replace(parameter, value=detached(parameter.value))
