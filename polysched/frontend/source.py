"""The syntax tree of a function, checked against its bytecode, and which of its variables are live where."""

from __future__ import annotations

import ast
import dis
import linecache
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from types import CodeType, FunctionType

from polysched.polyhedra.names import fresh

Definition = ast.FunctionDef | ast.Lambda
Names = frozenset[str]
_NONE: Names = frozenset()
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.Lambda, *_COMPREHENSIONS)


def definition(function: FunctionType) -> Definition | None:
    """None if the function has no source, or if its file has changed since it was compiled."""
    code = function.__code__
    return _find(
        code, code.co_filename, "".join(linecache.getlines(code.co_filename, function.__globals__))
    ) or _reread(code)


def _reread(code: CodeType) -> Definition | None:
    linecache.checkcache(code.co_filename)
    return _find(code, code.co_filename, "".join(linecache.getlines(code.co_filename)))


@lru_cache(maxsize=1024)
def _find(code: CodeType, file: str, text: str) -> Definition | None:
    nodes, codes = _parse(file, text)
    key = code.co_name, code.co_firstlineno
    twin = next((other for other in codes.get(key, ()) if other == code), None)
    twin = twin or next((other for other in codes.get(key, ()) if _behaves_alike(code, other)), None)
    candidates = nodes.get(key, [])
    if twin is None or len(candidates) < 2:
        return candidates[0] if twin and candidates else None
    # Several lambdas share the line. Ours is the innermost one whose body holds all of its instructions.
    spans = [((a, c), (b, d)) for a, b, c, d in twin.co_positions() if a and b and c is not None and d]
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
            stack = [compile(text, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)]
    except (SyntaxError, ValueError, RecursionError):
        return nodes, codes
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            nodes.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(part.lineno for part in node.decorator_list)])
            nodes.setdefault((node.name, first), []).append(node)
    while stack:
        code = stack.pop()
        codes.setdefault((code.co_name, code.co_firstlineno), []).append(code)
        stack += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return nodes, codes


def _behaves_alike(code: CodeType, twin: CodeType) -> bool:
    # pytest compiles a test module from its source with the assertions rewritten.
    return "@pytest_ar" in code.co_names or _essence(code) == _essence(twin)


def _essence(code: CodeType) -> list[object]:
    """The instructions, less the form of a method call, which depends on what else was compiled with them."""
    essence: list[object] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    instructions = [step for step in dis.get_instructions(code) if step.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
    for step in instructions:
        if isinstance(step.argval, CodeType):
            essence.append(_essence(step.argval))
        elif step.opcode in dis.hasjrel:
            essence.append((step.opname, sum(other.offset < step.argval for other in instructions)))
        else:
            essence.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), repr(step.argval)))
    return essence


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node, without going into a nested function or comprehension."""
    stack = list(roots)
    while stack:
        yield (node := stack.pop())
        if not isinstance(node, _SCOPES):
            stack.extend(ast.iter_child_nodes(node))


def assigned(roots: Iterable[ast.AST]) -> Names:
    names = set()
    for node in own_nodes(roots):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
    return frozenset(names)


def _used(root: ast.AST) -> Names:
    """The names that `root` reads from the scope that it stands in."""
    names: set[str] = set()
    for node in own_nodes([root]):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        elif isinstance(node, ast.FunctionDef | ast.Lambda):
            names |= _used(node.args) | routine(node).free
        elif isinstance(node, _COMPREHENSIONS):
            inner = _NONE.union(*map(_used, ast.iter_child_nodes(node)))
            names |= (inner - assigned(part.target for part in node.generators)) | _used(node.generators[0].iter)
    return frozenset(names)


@lru_cache(maxsize=4096)
def jumps(node: ast.stmt) -> bool:
    """Whether control may leave a statement other than at its end, or by raising."""
    if isinstance(node, ast.For | ast.While):
        return any(isinstance(inner, ast.Return) for inner in own_nodes(node.body)) or any(map(jumps, node.orelse))
    if isinstance(node, ast.If | ast.With):
        return any(map(jumps, node.body + getattr(node, "orelse", [])))
    return isinstance(node, ast.Return | ast.Continue | ast.Break)


def _counter(node: ast.AST) -> str | None:
    """The name in `k += step` or `k = k + step`, unless the step is plainly an element of an array."""
    match node:
        case ast.AugAssign(ast.Name(name), ast.Add() | ast.Sub(), step):
            pass
        case ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(old), ast.Add() | ast.Sub(), step)) if old == name:
            pass
        case _:
            return None
    loads = (part for part in ast.walk(step) if isinstance(part, ast.Subscript) and isinstance(part.value, ast.Name))
    return None if any(loads) else name


class Routine:
    """A function's `body`, which ends in a return, and its names. Those that a nested function reads are `captured`."""

    def __init__(self, node: Definition) -> None:
        end = ast.Return(node.body if isinstance(node, ast.Lambda) else None, lineno=node.lineno)
        self.body: list[ast.stmt] = [end] if isinstance(node, ast.Lambda) else [*node.body, end]
        parameters = {part.arg for part in ast.iter_child_nodes(node.args) if isinstance(part, ast.arg)}
        self.locals = assigned(self.body) | parameters
        self._uses: dict[ast.AST, Names] = {}
        self._assigned: dict[ast.For, list[str]] = {}
        inner = [part for part in own_nodes(self.body) if isinstance(part, ast.FunctionDef | ast.Lambda)]
        self.captured = _NONE.union(*map(_used, inner))
        # By loop: the names that an iteration may read before it assigns them, and those that may be read after it.
        self.read_first: dict[ast.stmt, Names] = {}
        self.read_after: dict[ast.stmt, Names] = {}
        # By loop: the names that an iteration may leave as they are.
        self.may_keep: dict[ast.stmt, Names] = {}
        self.counters = frozenset(filter(None, map(_counter, own_nodes(self.body))))
        self.free = (self._live(self.body, _NONE, _NONE, _NONE) | self.captured) - self.locals

    def assigned_in(self, loop: ast.For) -> list[str]:
        if loop not in self._assigned:
            self._assigned[loop] = sorted(assigned([loop.target, *loop.body]))
        return self._assigned[loop]

    def _use(self, node: ast.AST) -> Names:
        if node not in self._uses:
            self._uses[node] = _used(node)
        return self._uses[node]

    def _live(self, block: Sequence[ast.stmt], live: Names, on_continue: Names, on_break: Names) -> Names:
        """The names that are live before `block`, from those that are live wherever it leads."""
        for node in reversed(block):
            match node:
                case ast.If():
                    sides = (self._live(side, live, on_continue, on_break) for side in (node.body, node.orelse))
                    live = self._use(node.test).union(*sides)
                case ast.For() | ast.While():
                    targets, head = ([node.target], node.iter) if isinstance(node, ast.For) else ([], node.test)
                    if node not in self.read_first:
                        own = assigned(node.body)
                        self.may_keep[node] = self._live(node.body, own, own, own) - assigned(targets)
                        first = self._live(node.body, _NONE, _NONE, _NONE) - assigned(targets)
                        self.read_first[node] = first.union(*map(self._use, targets or [head]))
                    self.read_after[node] = after = live | self._live(node.orelse, live, on_continue, on_break)
                    again = after | self.read_first[node]
                    self._live(node.body, again, again, live)
                    live = again | self._use(head)
                case ast.With():
                    live = self._live(node.body, live, on_continue, on_break).union(*map(self._use, node.items))
                case ast.Continue():
                    live = on_continue
                case ast.Break():
                    live = on_break
                case ast.Return() | ast.Raise():
                    live = self._use(node)
                case ast.AnnAssign(value=None):
                    pass
                case _:
                    live = (live - assigned([node])) | self._use(node)
        return live


@lru_cache(maxsize=1024)
def routine(node: Definition) -> Routine:
    return Routine(node)


@lru_cache(maxsize=256)
def sum_as_loops(terms: ast.GeneratorExp) -> ast.FunctionDef:
    """`sum(terms)` as a function with loops, so that their bounds may be large or symbolic."""
    name = fresh("total", {node.id for node in ast.walk(terms) if isinstance(node, ast.Name)}, "_")
    template = ast.parse(f"def summed():\n {name} = 0\n {name} = {name} + 0\n return {name}")
    function = template.body[0]
    assert isinstance(function, ast.FunctionDef)
    for node in ast.walk(function):
        ast.copy_location(node, terms)
    step = function.body[1]
    assert isinstance(step, ast.Assign) and isinstance(step.value, ast.BinOp)
    step.value.right = terms.elt
    body: ast.stmt = step
    for part in reversed(terms.generators):
        for test in reversed(part.ifs):
            body = ast.copy_location(ast.If(test, [body], []), test)
        body = ast.copy_location(ast.For(part.target, part.iter, [body], []), part.iter)
    function.body[1] = body
    return function
