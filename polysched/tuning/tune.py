"""`tune`: its arguments, its progress bar, and what becomes of the best schedule."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

from tqdm import tqdm

from polysched.errors import ArgumentError
from polysched.frontend.parameters import bind
from polysched.frontend.trace import trace
from polysched.jitted.function import Jitted, recheck_records
from polysched.model.device import Device
from polysched.model.numerics import DEFAULT
from polysched.model.signature import ImplicitParameter
from polysched.passes.arguments import flag
from polysched.program import Program
from polysched.runtime.binding import in_order, with_implicit
from polysched.runtime.targets import resolve_target
from polysched.saved import records
from polysched.schedule import Schedule
from polysched.tuning.candidates import build, without_constants
from polysched.tuning.examples import on_host
from polysched.tuning.search import TimedSearch, microseconds


def tune(
    program: Program | Callable[..., Any],
    /,
    *examples: Any,
    budget: float = 60,
    target: str | None = None,
    device: Device | None = None,
    reassociate: bool | None = None,
    fastmath: bool | None = None,
    tensor_cores: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **named: Any,
) -> Schedule:
    """The fastest schedule that `budget` seconds of search find for a call like this one. `jit` uses it from then on.

    `program` is a `Program`, a function, or a jitted function, whose options are then the defaults. The examples are
    copied and never written. `executor` builds the candidates; threads do by default. Ctrl-C ends the search early.
    """
    start = time.monotonic()
    if isinstance(budget, bool) or not isinstance(budget, Real) or not float(budget) > 0:
        raise ArgumentError(f"budget must be a positive number of seconds, not {budget!r}", argument="budget")
    if executor is not None and not isinstance(executor, Executor):
        message = f"executor must be a concurrent.futures.Executor, such as Dask's client.get_executor(): {executor!r}"
        raise ArgumentError(message, argument="executor")
    flag(progress, "progress")
    numerics = DEFAULT
    if isinstance(program, Jitted):
        target = program._target if target is None else target
        device, numerics = program._device if device is None else device, program._numerics
    given = {"reassociate": reassociate, "fastmath": fastmath}
    numerics = replace(numerics, **{name: flag(value, name) for name, value in given.items() if value is not None})
    program, values = _program_and_values(program, examples, named)
    target = "auto" if target is None else target
    device, target = program._for(target, device).device, resolve_target(target)
    device = device if tensor_cores is None else replace(device, tensor_cores=tensor_cores)
    passed = [
        x for p, x in zip(program._state.signature.parameters, values, strict=True) if type(p) is not ImplicitParameter
    ]
    store = records.RecordStore(program.name, passed, target, device, numerics)
    old = store.get(records.fingerprint(program._state))

    bare, values = without_constants(program, values)
    builder = partial(build, bare, target, device, numerics)
    with ExitStack() as stack:
        report = _progress(stack, program.name, start, budget, progress)
        search = TimedSearch(builder({}), bare._state, on_host(values))
        if old:
            search.frontier.add(old.choices, 0)
        if executor is None:
            executor = ThreadPoolExecutor(thread_name_prefix="polysched-tune")
            stack.callback(executor.shutdown, wait=False)
        try:
            with suppress(KeyboardInterrupt):
                report(search)
                search.run(builder, executor, start + budget, partial(report, search))
        finally:
            record = _record(program, target, search)
            if old is None or search.has_tried(old.choices) or record.seconds < old.seconds:
                _keep(store, record, old, program.name)
            else:  # The search ended before it came to the old record.
                record = old
    return program._recorded(record)


def _program_and_values(
    program: Any, examples: tuple[Any, ...], named: dict[str, Any]
) -> tuple[Program, tuple[Any, ...]]:
    """The program, and a value for each of its parameters."""
    if isinstance(program, Program):
        return program, in_order(program._state.signature, examples, named)
    if not callable(program):
        raise ArgumentError(f"tune takes a program or a function, not {type(program).__name__}", argument="program")
    function = program._function if isinstance(program, Jitted) else program
    traced = trace(function, examples, named, specs=False)
    leaves, _ = bind(function, examples, named).leaves()
    return Program(traced.state, traced.notes), with_implicit(traced.state.signature, leaves)


def _progress(stack: ExitStack, name: str, start: float, budget: float, shown: bool) -> Callable[[TimedSearch], None]:
    finite = math.isfinite(budget)
    layout = "{desc} |{bar}| {n:.0f}/{total:.0f} s{postfix}" if finite else "{desc} {n:.0f} s{postfix}"
    bar = tqdm(desc=f"tuning {name}", total=budget if finite else None, bar_format=layout, disable=not shown)
    stack.enter_context(bar)

    def report(search: TimedSearch) -> None:
        bar.n = min(time.monotonic() - start, budget)
        bar.set_postfix_str(f"{search.verdicts.total()} tried, best {microseconds(search.best[1])}")

    return report


def _record(program: Program, target: str, search: TimedSearch) -> records.Record:
    best, seconds = search.best
    counts = ", ".join(f"{count} {verdict}" for verdict, count in search.verdicts.items())
    times = f"{microseconds(seconds)} against {microseconds(search.untuned_seconds)} untuned"
    notes = [*best.notes, f"Tuned on {target}: {times}. Candidates: {counts}."]
    key, symbols = records.fingerprint(program._state), records.symbols(program._state)
    return records.Record(best.steps, key, target, symbols, seconds, best.choices, best.reasons, notes)


def _keep(store: records.RecordStore, record: records.Record, old: records.Record | None, name: str) -> None:
    try:
        store.put(record, replacing=old)
    except OSError as error:  # The caller still gets the schedule.
        message = "polysched: the tuned schedule is not recorded, so jit will not find it (%s). Set %s."
        logging.getLogger("polysched").warning(message, error, "POLYSCHED_TUNING_DIR")
    recheck_records(name)
