"""`raise` and `assert`. Under a condition on data, one becomes a check, and what follows takes the other side.

    if x[i] < 0:                                   check(not x[i] < 0, "ValueError: negative, at f.py:2")
        raise ValueError("negative")       ->      y[i] = sqrt(x[i])
    y[i] = sqrt(x[i])

Nothing depends on the check, so it orders no iterations. Its message is fixed while tracing: a part that only the run
could fill in stays as the source has it.
"""

import ast
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from polysched.errors import Error, Unsupported
from polysched.frontend.python.control.variables import Retrace, Unreadable
from polysched.frontend.python.interpreter.evaluate import Evaluator, Raised, Stopped
from polysched.frontend.python.interpreter.locations import quoted
from polysched.frontend.tracing.builders import negate
from polysched.frontend.tracing.facts import Specialise
from polysched.model.expressions import Apply, Expression

_PRINTABLE = (str, int, float, complex, np.generic, np.dtype, type(None))
_CONVERSIONS: dict[int, Callable[[Any], Any]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}
_UNKNOWN = object()


@dataclass(frozen=True)
class Message(Unreadable):
    """A variable that holds an f-string of traced values. Only a `raise` can use it."""

    text: str = ""


def failure_of(node: ast.Assert) -> ast.Raise:
    """The `raise` that stands for a failed assertion."""
    message = node.msg or ast.Constant(f"{quoted(node.test)} is false")
    return _raising(AssertionError, message, node)


def endless_recursion(node: ast.Call) -> ast.Raise:
    return _raising(RecursionError, ast.Constant(f"{quoted(node)} never ends"), node)


def _raising(kind: Any, message: ast.expr, place: ast.AST) -> ast.Raise:
    return ast.fix_missing_locations(ast.copy_location(ast.Raise(ast.Call(ast.Constant(kind), [message], [])), place))


def stop(evaluator: Evaluator, node: ast.Raise) -> NoReturn:
    """Leave the present path."""
    if node.exc is None:
        raise Unsupported("a `raise` with no exception")
    recorder, scope, fault = evaluator.recorder, evaluator.facts.scope, _fault(evaluator, node.exc)
    if scope.predicate is None:
        raise Raised(f"the function stops at {recorder.facts.place}, with {fault}")
    with recorder.facts.inside(replace(scope, predicate=None)):
        recorder.assertion(_opposite(scope.predicate), f"{fault},").name = "check"
    raise Stopped(scope)


def _opposite(condition: Expression) -> Expression:
    is_negated = isinstance(condition, Apply) and condition.operation == "logical_not"
    return condition.children[0] if is_negated else negate(condition)


def message_of(evaluator: Evaluator, node: ast.expr) -> Message | None:
    """What a variable is given for an f-string that has no value while tracing."""
    if not isinstance(node, ast.JoinedStr) or _known(evaluator, node) is not _UNKNOWN:
        return None
    return Message(f"this use of {quoted(node)}, which formats a traced value,", text=_text(evaluator, node))


def _fault(evaluator: Evaluator, error: ast.expr) -> str:
    """The exception's name, and its message if it has one."""
    kind, arguments = (error.func, error.args) if isinstance(error, ast.Call) else (error, [])
    if isinstance(found := _known(evaluator, kind), BaseException):
        name, message = type(found).__name__, str(found)
    else:
        name = found.__name__ if isinstance(found, type) else ast.unparse(kind)
        message = ", ".join(_text(evaluator, argument) for argument in arguments)
    return f"{name}: {message}" if message else name


def _text(evaluator: Evaluator, node: ast.expr) -> str:
    if _is_printable(value := _known(evaluator, node)):
        return str(value)
    match node:
        case ast.JoinedStr():
            return "".join(_text(evaluator, part) for part in node.values)
        case ast.FormattedValue():
            if not _is_printable(value := _known(evaluator, node.value)):
                return _text(evaluator, node.value)
            form = _known(evaluator, node.format_spec) if node.format_spec else ""
            converted = _CONVERSIONS[node.conversion](value) if node.conversion in _CONVERSIONS else value
            return format(converted, form if isinstance(form, str) else "")
        case ast.Name(name) if isinstance(held := evaluator.frame.variables.get(name), Message):
            return held.text
        case ast.BinOp(left, ast.Add(), right) if _is_text(node):
            return _text(evaluator, left) + _text(evaluator, right)
        case ast.BinOp(ast.Constant(str(template)), ast.Mod()) | ast.Call(ast.Attribute(ast.Constant(str(template)))):
            return template
    return f"{{{ast.unparse(node)}}}"


def _is_text(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return _is_text(node.left) or _is_text(node.right)
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


def _is_printable(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_printable, value))
    return isinstance(value, _PRINTABLE)


def _known(evaluator: Evaluator, node: ast.expr) -> Any:
    """The value of `node`, or `_UNKNOWN` if it has none while tracing. The program neither gains nor requires more."""
    checkpoint = evaluator.recorder.checkpoint()
    try:
        value = evaluator.evaluate(node)
        return evaluator.wrap(value) if isinstance(value, tuple | list) else value
    except (Error, Retrace, Specialise, Stopped):
        return _UNKNOWN
    finally:
        evaluator.recorder.roll_back(checkpoint)
