"""Recursion that only mirrors its arguments, as in `cdf(-x)` or `beta(b, a)`. If it came twice it would never end."""

import ast
from types import FunctionType

from polysched.frontend.python.syntax.ast_helpers import assigned
from polysched.frontend.python.syntax.function_info import FunctionInfo


def is_mirroring(call: ast.Call, function: FunctionType, info: FunctionInfo) -> bool:
    """Whether this call, in the body of `function`, is of itself and gives its arguments back if it is made twice."""
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount]
    if getattr(call.func, "id", None) != code.co_name or call.keywords or len(call.args) != len(parameters):
        return False
    sources = {}
    for parameter, argument in zip(parameters, call.args, strict=True):
        match argument:
            case ast.Name(name):
                sources[parameter] = name, 1
            case ast.UnaryOp(ast.USub(), ast.Name(name)):
                sources[parameter] = name, -1
            case _:
                return False
    comes_back = all(sources.get(name) == (parameter, sign) for parameter, (name, sign) in sources.items())
    return comes_back and assigned(info.body).isdisjoint([*parameters, code.co_name])
