"""How a step is declared. Each file in `loops/`, `rewrites/`, `mapping/` and `repeats/` holds the step of its name:

    def _offers(at: Site) -> Offers:
        yield at.offer(at.name, at.factor(4))

    @declare(_offers, per_loop="factor", makes={"outer": "i.outer", "inner": "i.inner"})
    def split(state: State, loop: str, factor: int) -> Outcome:
        '''Run `loop` as an outer loop over an inner one. ... Always legal: no instance moves.'''

The method of `Schedule`, the replay, the explorer's moves and the random tests follow from that as the program runs.
`make steps` writes the method's type stub and the manual's row.
"""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from polysched.errors import ArgumentError
from polysched.model.state import State
from polysched.passes.site import Site
from polysched.passes.step import Step
from polysched.process.forks import importing

GROUPS = "loops", "rewrites", "mapping", "repeats"
# The group of each step. A step's file is imported when the step is first used.
STEPS = {
    module.name: group
    for group in GROUPS
    for module in pkgutil.iter_modules([str(Path(__file__).with_name(group))])
    if not module.ispkg
}

# The names of loops, by their role, outermost or earliest first.
Made = Mapping[str, Sequence[str]]


class Outcome(NamedTuple):
    """What a step gives: the new state, and the loops that it made. A pass that makes none returns the state alone."""

    state: State
    made: Made


@dataclass(frozen=True)
class Declaration:
    """A pass, which takes a state and JSON values, and all that is known of it as a step. See `declare`."""

    run: Callable[..., State | Outcome]
    offers: Callable[[Site], Iterable[Step]]
    makes: Mapping[str, str]
    per_loop: str | None
    named: tuple[str, ...]
    mendable: bool

    @property
    def name(self) -> str:
        return self.run.__name__

    @cached_property
    def signature(self) -> inspect.Signature:
        """That of the pass, without the state."""
        whole = inspect.signature(self.run)
        return whole.replace(parameters=list(whole.parameters.values())[1:])

    @property
    def takes_all_loops(self) -> bool:
        """Whether the pass takes one dict of all the loops and their values, as `tile` does."""
        return self.per_loop is not None and self.per_loop not in self.signature.parameters

    def steps_for(self, args: Sequence[Any], options: Mapping[str, Any]) -> list[Step]:
        """What a call of the method comes to. Raises `TypeError` as Python would for such a call."""
        if self.per_loop is None:
            return [self._recorded(*args, **options)]
        parameters = self.signature.parameters.values()
        shared = {p.name: options[p.name] for p in parameters if p.kind is p.KEYWORD_ONLY and p.name in options}
        values = self._by_loop(args, {name: value for name, value in options.items() if name not in shared})
        if self.takes_all_loops:
            return [self._recorded(values, **shared)]
        if not values:
            raise ArgumentError(f"{self.name} needs a loop and a {self.per_loop}")
        return [self._recorded(loop, value, **shared) for loop, value in values.items()]

    def _by_loop(self, args: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        """One dict for `("i", 4)`, `("i", factor=4)`, `(loop="i", factor=4)`, `({"i": 4})` and `(i=4)`."""
        assert self.per_loop is not None
        # `bind(loop="block.x")` binds a loop that is called "loop".
        is_spelt_out = self.per_loop in keywords or not self.takes_all_loops
        if not args and is_spelt_out and isinstance(keywords.get("loop"), str):
            args = [keywords.pop("loop")]
        match args:
            case [str(loop), value]:
                first = {loop: value}
            case [str(loop)]:
                first = {loop: keywords.pop(self.per_loop, None)}
            case [Mapping() as given]:
                first = dict(given)
            case [] | [None]:
                first = {}
            case _:
                forms = f"a loop and `{self.per_loop}`, a dict of loop names, or keywords"
                raise ArgumentError(f"{self.name} takes {forms}, not {', '.join(map(repr, args))}")
        return first | keywords

    def _recorded(self, /, *args: Any, **options: Any) -> Step:
        """Required arguments are recorded by position, and others by name unless they have their default."""
        try:
            call = self.signature.bind(*args, **options)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        call.apply_defaults()
        by_position: list[Any] = []
        by_name = {}
        for name, value in call.arguments.items():
            parameter = self.signature.parameters[name]
            is_default = type(value) is type(parameter.default) and value == parameter.default
            if name in self.named:
                by_name[name] = value
            elif parameter.kind is parameter.VAR_POSITIONAL:
                by_position += value
            elif is_default:
                continue
            elif parameter.kind is parameter.POSITIONAL_ONLY:
                by_position.append(value)
            elif parameter.kind is parameter.KEYWORD_ONLY or parameter.default is not parameter.empty:
                by_name[name] = value
            else:
                by_position.append(value)
        return Step(self.name, *by_position, **by_name)


_Pass = TypeVar("_Pass", bound=Callable[..., State | Outcome])
_DECLARED: dict[str, Declaration] = {}


def declare(
    offers: Callable[[Site], Iterable[Step]] = lambda at: [at.offer(at.name)],
    *,
    makes: Mapping[str, str] | None = None,
    per_loop: str | None = None,
    named: tuple[str, ...] = (),
    mendable: bool = False,
) -> Callable[[_Pass], _Pass]:
    """Declare a pass as a step. Its docstring shows the loops before and after, and ends with when it is legal.

    `offers` gives the candidates at a loop, legal or not: by default the step with that loop as its one argument.
    `makes` has an example name for each role of the loops that it makes. A step that takes a loop and one value says
    what that value is called in `per_loop`, and can then be called with a dict or with keywords too. The `named`
    arguments are always recorded, and by name. If the step is `mendable`, its refusal comes with a search for steps
    after which it is legal.
    """

    def register(run: _Pass) -> _Pass:
        _DECLARED[run.__name__] = Declaration(run, offers, makes or {}, per_loop, named, mendable)
        return run

    return register


def declaration(name: str) -> Declaration:
    if not isinstance(name, str) or name not in STEPS:
        raise ArgumentError(f"there is no step {name!r}; the steps are {', '.join(sorted(STEPS))}")
    if name not in _DECLARED:
        with importing():
            import_module(f"{__package__}.{STEPS[name]}.{name}")
    return _DECLARED[name]
