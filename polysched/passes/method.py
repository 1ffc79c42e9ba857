"""The method that follows from a step's declaration."""

from collections.abc import Callable
from functools import cached_property
from inspect import Parameter, Signature, getdoc
from types import NoneType
from typing import Any, get_args, get_type_hints

from polysched.passes.declaration import Declaration, declaration


class StepMethod:
    """Stands in a class for the method of one step, which is made, and the step imported, on first use."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, schedule: object, owner: type | None = None) -> Any:
        return self._function.__get__(schedule, owner)

    @cached_property
    def _function(self) -> Callable[..., Any]:
        declared = declaration(self._name)

        def method(self: Any, /, *args: Any, **options: Any) -> Any:
            return self._after(*declared.steps_for(args, options))

        method.__name__, method.__qualname__ = declared.name, f"Schedule.{declared.name}"
        method.__doc__ = method_doc(declared)
        vars(method)["__signature__"] = method_signature(declared)
        return method


def method_signature(declared: Declaration) -> Signature:
    parameters = list(declared.signature.parameters.values())
    if declared.per_loop is not None:
        hint = get_type_hints(declared.run)[parameters[0].name if declared.takes_all_loops else declared.per_loop]
        value = [kind for kind in get_args(hint) or [hint] if kind is not NoneType][-1].__name__
        loop = f"str | Mapping[str, {value}] | None"
        parameters = [
            Parameter("loop", Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=loop),
            Parameter(declared.per_loop, Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=f"{value} | None"),
            *(parameter for parameter in parameters if parameter.kind is Parameter.KEYWORD_ONLY),
            Parameter("by_loop", Parameter.VAR_KEYWORD, annotation=value),
        ]
    return Signature([Parameter("self", Parameter.POSITIONAL_ONLY), *parameters], return_annotation="Self")


def method_doc(declared: Declaration) -> str:
    paragraphs = [getdoc(declared.run) or ""]
    if declared.per_loop is not None:
        paragraphs.append(f"Give a loop and its {declared.per_loop}, or several as a dict or as keywords.")
    if declared.makes:
        roles = (f"{role} ({example})" for role, example in declared.makes.items())
        paragraphs.append(f"`made` then has these roles: {', '.join(roles)}.")
    return "\n\n".join(paragraphs)
