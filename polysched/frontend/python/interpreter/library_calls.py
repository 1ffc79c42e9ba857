"""The functions of `frontend.library`, moved to the line that calls them, so that errors and notes point there."""

import ast
import copy
from functools import lru_cache
from types import FunctionType

from polysched.errors import InternalError
from polysched.frontend.python.syntax.source import Definition, definition


@lru_cache(maxsize=256)
def at_line(function: FunctionType, file: str, line: int) -> tuple[FunctionType, Definition]:
    """`function` and its syntax tree, as if all of it stood in one line of `file`."""
    if (node := copy.deepcopy(definition(function))) is None:
        raise InternalError(f"the source of polysched's {function.__name__} is missing, or has changed")
    for part in ast.walk(node):
        if hasattr(part, "lineno"):
            vars(part).update(lineno=line, end_lineno=line)
    code = function.__code__.replace(co_filename=file, co_firstlineno=line)
    return FunctionType(code, function.__globals__), node
