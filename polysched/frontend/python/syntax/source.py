"""The syntax tree of a function, checked against its bytecode."""

import ast
import dis
import linecache
import warnings
from functools import lru_cache
from types import CodeType, FunctionType

from polysched.frontend.python.syntax.bytecode import nested_codes

Definition = ast.FunctionDef | ast.Lambda


def definition(function: FunctionType) -> Definition | None:
    """None if the function has no source, or if its file has changed since it was compiled."""
    code = function.__code__
    if code.co_filename.startswith("<frozen "):  # Only some versions of Python would find the text.
        return None
    file = code.co_filename
    if (found := _find(code, file, "".join(linecache.getlines(file, function.__globals__)))) is not None:
        return found
    linecache.checkcache(file)
    return _find(code, file, "".join(linecache.getlines(file)))


@lru_cache(maxsize=1024)
def _find(code: CodeType, file: str, text: str) -> Definition | None:
    nodes, codes = _parse(file, text)
    key = code.co_name, code.co_firstlineno
    compiled = next((other for other in codes.get(key, ()) if other == code), None)
    compiled = compiled or next((other for other in codes.get(key, ()) if _behaves_alike(code, other)), None)
    candidates = nodes.get(key, [])
    if compiled is None or len(candidates) < 2:
        return candidates[0] if compiled and candidates else None
    # Several lambdas share the line. Ours is the innermost one whose body holds all of its instructions.
    spans = [((a, c), (b, d)) for a, b, c, d in compiled.co_positions() if a and b and c is not None and d]
    for node in sorted(candidates, key=lambda node: -node.col_offset):
        body = node.body
        if isinstance(body, ast.expr) and spans:
            start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
            if all(start <= first and last <= end for first, last in spans if (first, last) != _span(node)):
                return node
    return None


def _span(node: ast.expr | ast.stmt) -> tuple[tuple[int, int], tuple[int | None, int | None]]:
    return (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)


_Key = tuple[str, int]


@lru_cache(maxsize=32)
def _parse(file: str, text: str) -> tuple[dict[_Key, list[Definition]], dict[_Key, list[CodeType]]]:
    """The functions of a file and their code, by name and first line."""
    nodes: dict[_Key, list[Definition]] = {}
    codes: dict[_Key, list[CodeType]] = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it loaded the file.
            tree = ast.parse(text)
            module = compile(text, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return nodes, codes
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            nodes.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(part.lineno for part in node.decorator_list)])
            nodes.setdefault((node.name, first), []).append(node)
    for code in nested_codes(module):
        codes.setdefault((code.co_name, code.co_firstlineno), []).append(code)
    return nodes, codes


def _behaves_alike(code: CodeType, compiled: CodeType) -> bool:
    # pytest compiles a test module from its source with the assertions rewritten.
    return "@pytest_ar" in code.co_names or _normalised(code) == _normalised(compiled)


def _normalised(code: CodeType) -> list[object]:
    """The instructions, less the form of a method call, which depends on what else was compiled with them."""
    steps: list[object] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    instructions = [step for step in dis.get_instructions(code) if step.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
    for step in instructions:
        if isinstance(step.argval, CodeType):
            steps.append(_normalised(step.argval))
        elif step.opcode in dis.hasjrel:
            steps.append((step.opname, sum(other.offset < step.argval for other in instructions)))
        else:
            steps.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), repr(step.argval)))
    return steps
