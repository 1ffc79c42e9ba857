"""From a Python function and its arguments to statements, arrays and a tree in source order."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from polysched.analysis.exits import exit_of, is_endless
from polysched.arguments.snapshots import detached
from polysched.errors import ArgumentError, Error, Unsupported
from polysched.frontend.assemble import Assembly
from polysched.frontend.caller_containers import CallerContainers
from polysched.frontend.constants import Choice, with_fewest_constants
from polysched.frontend.implicit_arguments import ImplicitArguments, StaleConstant
from polysched.frontend.limits import OverLimit, check_limit
from polysched.frontend.numpy.result_orders import normalise_temporaries
from polysched.frontend.parameters import Arguments, BoundArguments, bind
from polysched.frontend.python.interpreter.execute import Interpreter
from polysched.frontend.python.interpreter.locations import FAULTS, located_in
from polysched.frontend.python.outside.guards import Guards
from polysched.frontend.return_values import renamed
from polysched.frontend.sharing import Sharing
from polysched.frontend.tracing.facts import Facts, NeedsCompaction, NeedsSizes, Specialise
from polysched.frontend.tracing.recorder import Overflow, Recorder
from polysched.model.expressions import Checked, postorder
from polysched.model.signature import ArrayParameter, ConstantParameter, Parameter, Signature
from polysched.model.state import State
from polysched.model.statements import Assign, Statement
from polysched.polyhedra.context import budget
from polysched.process.imports import lazy_imports
from polysched.process.progress import doing

with lazy_imports():
    from polysched.frontend.obstacles import with_later_obstacles


@dataclass(frozen=True)
class Traced:
    """`notes` says what the trace gave up: a size that stays specialised, or a loop that is unrolled.

    `examples` holds the value in this call of each size that is a symbol. `guards` knows what was read from outside.
    """

    state: State
    notes: tuple[str, ...]
    examples: Mapping[str, int]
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
    With `specs` the program also keeps the values of arrays from outside. Without, it reads them at each call.
    """
    if not callable(function):
        raise ArgumentError(f"expected a function, not a value of type {type(function).__name__}")
    return trace_call(function, bind(function, args, kwargs).flattened(specs), symbolic, specs, keeps=specs)


def trace_call(
    function: Callable[..., Any],
    call: BoundArguments,
    symbolic: frozenset[tuple[str, int | None]],
    specs: bool,
    keeps: bool,
    ragged: frozenset[tuple[str, int | None]] = frozenset(),
) -> Traced:
    """The same for a call that is bound and flattened. Of the `ragged` symbols, no divisor is assumed."""

    def attempt(choice: Choice) -> Traced:
        choice.counting = counting
        return _without_overflows(_Tracing(function, call, symbolic, specs, keeps, choice, ragged))

    written: set[str] = set()
    counting: set[str] = set()
    try:
        with doing("tracing", name_of(function)):
            traced, notes = with_fewest_constants(attempt, written, folds_tables=keeps)
    except OverLimit:
        raise
    except Unsupported as refusal:
        choice = Choice(written=written, counting=counting)
        raise with_later_obstacles(refusal, function, call, specs, choice) from refusal.__cause__
    return replace(traced, notes=(*notes, *traced.notes))


def _without_overflows(tracing: "_Tracing") -> Traced:
    first = traced = tracing.run()
    with suppress(Error):  # Unrolling is never the cause of a refusal.
        while tracing.overflows:
            if tracing.overflows <= tracing.avoided:
                return first
            tracing.avoided |= tracing.overflows
            traced = tracing.run()
            check_limit("statements", len(traced.state.statements))
        return traced
    return first


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", None) or getattr(getattr(function, "func", None), "__name__", "function"))


@dataclass
class _Tracing:
    """The attempts at one call. The last one is predicted to report `overflows`, and has unrolled those `avoided`."""

    function: Callable[..., Any]
    call: BoundArguments
    symbolic: frozenset[tuple[str, int | None]]
    specs: bool
    keeps: bool
    choice: Choice
    ragged: frozenset[tuple[str, int | None]]
    overflows: frozenset[Overflow] = frozenset()
    avoided: frozenset[Overflow] = frozenset()
    as_sizes: frozenset[str] = frozenset()
    compacted: frozenset[str] = frozenset()

    def run(self) -> Traced:
        """Trace until the function needs no more of the symbols to have their example values."""
        fixed = frozenset(name for overflow in self.avoided for name in overflow.symbols)
        notes = [f"{name} stays fixed, because of an integer that only Python can compute" for name in sorted(fixed)]
        while True:
            arguments = self._arguments(fixed)
            try:
                with budget("tracing"), np.errstate(all="ignore"):
                    return self._attempt(arguments, notes)
            except StaleConstant:
                continue
            except NeedsSizes as wanted:
                self.as_sizes |= wanted.arguments
                continue
            except NeedsCompaction as asked:
                self.compacted |= asked.places
                continue
            except Specialise as need:
                symbols, reason = need.symbols, need.reason
            except Error as error:
                if not arguments.examples or isinstance(error, OverLimit):
                    raise
                # With every size fixed the function may yet trace, and if not, the message has the user's numbers.
                symbols = frozenset(arguments.examples)
                reason = error.construct.rstrip(",") if isinstance(error, Unsupported) else str(error)
            fixed |= symbols
            for name in sorted(symbols):
                notes.append(f"{name} stays fixed at {arguments.examples[name]}, because of {reason}")

    def _arguments(self, fixed: frozenset[str]) -> Arguments:
        return Arguments(self.call, self.symbolic, self.specs, fixed, self.choice, self.as_sizes, self.ragged)

    def _attempt(self, arguments: Arguments, notes: list[str], force_int64: bool = False) -> Traced:
        function, call, names = self.function, self.call, list(self.call.values)
        recorder = Recorder(Facts(arguments.sizes, arguments.examples))
        recorder.facts.force_int64 = force_int64
        recorder.can_start_again, recorder.compacted = True, self.compacted
        recorder.unrolled_loops = frozenset(overflow.place for overflow in self.avoided)
        values, guards = arguments.values(recorder), Guards(names)
        implicit = ImplicitArguments(arguments, values, recorder, guards, self.choice, self.keeps)
        interpreter = Interpreter(recorder, guards, implicit.traced)
        containers = CallerContainers(recorder, call, values)
        interpreter.are_identical_arguments = containers.are_identical
        returned: list[str] = []
        try:
            guards.root(function, [*names, *containers.keywords])
            parameters = tuple(_guarded(parameter, guards) for parameter in arguments.parameters)
            value = interpreter.call(function, containers.args, containers.keywords)
            result, changed = containers.describe(value, returned)
        except (Unsupported, RecursionError, *FAULTS) as error:
            if recorder.left_masked:  # An array may do what `Masked` could not.
                raise NeedsCompaction(frozenset(recorder.left_masked)) from None
            implicit.note_writes()
            if recorder.facts.could_force_int64 and isinstance(error, Unsupported) and not isinstance(error, OverLimit):
                # An int of 128 bits is data, and so can bound no loop or slice.
                return self._attempt(self._arguments(arguments.fixed), notes, force_int64=True)
            raise located_in(function, error) from error.__cause__

        sharing = Sharing(recorder, returned)
        if sharing.refusals:
            raise sharing.refusals[0]
        sharing.repeat_writes()
        implicit.note_writes()
        implicit.note_bounds()
        implicit_parameters, implicit_arrays = implicit.finish()
        parameters = tuple(
            replace(each, reads=guards.reads_from(each.value)) if isinstance(each, ConstantParameter) else each
            for each in (*parameters, *implicit_parameters)
        )
        written = recorder.written_since(0)
        guards.finish(call.values, {p.name for p in parameters if isinstance(p, ArrayParameter) and p.array in written})

        has_loops = any(operation.scope.loops for operation in recorder.operations)
        normalise_temporaries(recorder, returned)
        assembly = Assembly(
            recorder, arguments.checked_arrays(written, has_loops), returned, [each.name for each in parameters]
        )
        self.overflows = _reported(recorder.overflows, assembly.statements.values())
        result = renamed(result, assembly.names)
        defaults, identities = tuple(call.defaults.items()), tuple(containers.identities)
        signature = Signature(
            name_of(function), parameters, result, defaults, call.trees, implicit_arrays, changed, identities
        )
        state = State(signature, recorder.facts.sizes, assembly.arrays, assembly.statements, assembly.tree)
        _check_ends(state)
        return Traced(state, tuple(dict.fromkeys([*notes, *recorder.notes])), dict(arguments.examples), guards)


def _check_ends(state: State) -> None:
    for loop in state.loops.values() if state.sizes.unbounded else ():
        if is_endless(state, loop) and exit_of(state, loop) is None:
            hint = "Give it a bound, as in `for _ in range(limit)` with a `break`."
            raise Unsupported(f"the loop `{loop.name}`, which cannot be shown to end where its test fails,", hint=hint)


def _reported(predicted: set[Overflow], statements: Iterable[Statement]) -> frozenset[Overflow]:
    """The overflows that the finished program would report. Where only low bits are used, the check is gone."""
    bodies = [statement.body for statement in statements if predicted and isinstance(statement.body, Assign)]
    nodes = postorder(root for body in bodies for root in (body.target, body.value))
    faults = {node.message for node in nodes if isinstance(node, Checked)}
    return frozenset(overflow for overflow in predicted if overflow.fault in faults)


def _guarded(parameter: Parameter, guards: Guards) -> Parameter:
    """The program keeps a copy of a constant, so that a module can tell when the original has changed."""
    if not isinstance(parameter, ConstantParameter):
        return parameter
    guards.argument(parameter.value)
    return replace(parameter, value=detached(parameter.value))
