"""What is refused whatever its operands are and however its loops are traced, and the way round each."""

import ast
import re

from polysched.errors import Unsupported

OUTSIDE = "Do that part outside the function, and pass its result in."

# By a pattern for the full name of a function, a method or an attribute. The first that matches is taken.
_CALLS = {
    r".*\b(random|secrets|_random)\b.*": "Draw the numbers outside the function, and pass them in as an array.",
    r".*\b(sort|sorted|argsort|lexsort|sort_complex|(arg)?partition|unique\w*)": (
        "Sort outside the function, and pass the result in. For an extreme, use min, max, argmin or argmax."
    ),
    r".*\.(nan)?(percentile|quantile|median)": "It needs a sort: compute it outside the function, and pass it in.",
    r".*\bfft\b.*": "Transform outside the function, or for a short axis multiply by the matrix of the transform.",
    r".*\b(print|pprint|logging|_?warnings|tqdm)\b.*": "Remove it, or return the values and report them afterwards.",
    r"_?heapq\..*": "Keep the priorities in an array, and take its argmin.",
    r"builtins\.set": "Use an array of flags.",
    r"builtins\.(str|repr|format)": "Return the value, and format it after the call.",
    r"(time|datetime)\..*": "Read the clock outside the function.",
    r".*\b(open|input|load|loadtxt|genfromtxt|fromfile)": "Read it outside the function, and pass the arrays in.",
    r".*\b(save\w*|tofile|write|matplotlib\..*)": "Return the arrays, and save or plot them after the call.",
    r"(numpy|scipy)\.linalg\..*": "Call it outside the function and pass the result in, or write it with loops.",
    r"(numpy|scipy|math)\..*": "Write it with the supported functions or with loops, or call it outside the function.",
}
_SYNTAX: dict[type, str] = {
    ast.Try: "Test for the case with `if`, or put the `try` around the call.",
    ast.Global: "Pass the value in, and return the new one.",
    ast.Nonlocal: "Pass the value in, and return the new one.",
    ast.Match: "Use `if` and `elif`.",
    ast.With: "Put the `with` around the call.",
    ast.ClassDef: "Define it outside the function.",
    ast.FunctionDef: "Define it outside the function, or without a decorator.",
    ast.Import: "Import it outside the function.",
    ast.ImportFrom: "Import it outside the function.",
    ast.GeneratorExp: "Use a list comprehension.",
    ast.SetComp: "Use a list, or an array of flags.",
    ast.Set: "Use a tuple, or an array of flags.",
    ast.FormattedValue: "Return the value, and format it after the call.",
    ast.NamedExpr: "Assign it in a statement of its own.",
    ast.Attribute: "Return the value and assign it after the call, or write into an array with `[...] =`.",
}


class Outright(Unsupported):
    """No other way of tracing would get past this, so it counts wherever it is met."""


def way_round_call(name: str) -> str:
    """For a name with its module, such as `numpy.fft.rfft`."""
    return next((hint for pattern, hint in _CALLS.items() if re.fullmatch(pattern, name)), OUTSIDE)


def way_round_syntax(node: ast.AST) -> str:
    return _SYNTAX.get(type(node), OUTSIDE)


def way_round_keyword(error: Exception) -> str | None:
    """For a TypeError about a keyword. A handler's signature has only the arguments that it supports."""
    found = re.search(r"unexpected keyword argument '(\w+)'", str(error))
    return found and f"It cannot take `{found[1]}=` here. Leave that out, or do that part outside the function."
