"""Errors of traced code, with the user's place in them."""

import ast
import inspect
from collections.abc import Callable
from typing import Any

from polysched.errors import Error, Unsupported
from polysched.frontend.tracing.refusals import Outright, way_round_keyword

# What Python and NumPy raise for code that is wrong.
FAULTS = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, NameError, MemoryError)


def too_deep() -> Unsupported:
    return Outright("nesting this deep", hint="Write recursion that data ends as a `while` loop.")


def located(error: Exception, file: str, line: int, construct: Callable[[], str]) -> Exception:
    """`error` as one of ours, with the user's place in it."""
    if isinstance(error, Unsupported):
        return error if error.file else type(error)(error.construct, file=file, line=line, hint=error.hint)
    if isinstance(error, Error):
        return error
    if (hint := way_round_keyword(error)) is not None:
        return Outright(construct(), file=file, line=line, hint=hint)
    found = Unsupported(construct(), file=file, line=line, hint=f"{type(error).__name__}: {error}")
    found.__cause__ = error
    return found


def located_in(function: Callable[..., Any], error: Exception) -> Exception:
    """The same, for an error that no line of `function` has claimed."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else ("", 0)
    if isinstance(error, RecursionError):
        error = too_deep()
    return located(error, file, line, lambda: "this call")


def quoted(node: ast.AST) -> str:
    try:
        text = ast.unparse(node).partition("\n")[0]
    except RecursionError:
        return "this expression"
    return f"`{text if len(text) <= 60 else text[:57] + '...'}`"
