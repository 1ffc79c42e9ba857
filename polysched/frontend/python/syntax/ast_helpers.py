"""Walking Python's syntax trees, and building small ones."""

import ast
from collections import Counter
from collections.abc import Iterable, Iterator
from types import UnionType

Block = list[ast.stmt]
Names = frozenset[str]

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.Lambda, *COMPREHENSIONS)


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


def mentions(roots: Iterable[ast.AST]) -> Counter[str]:
    """How often each variable is mentioned, in nested functions too."""
    return Counter(node.id for root in roots for node in ast.walk(root) if isinstance(node, ast.Name))


def contains(roots: Iterable[ast.AST], kind: type | UnionType) -> bool:
    return any(isinstance(node, kind) for node in own_nodes(roots))


def spliced(text: str, place: ast.AST, **parts: ast.expr | Block) -> Block:
    """The statements in `text`, at the line of `place`. A name in `parts` stands for that expression or block."""

    class Splice(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> object:
            return parts.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> object:
            return parts.get(getattr(node.value, "id", ""), node)

    tree = ast.parse(text)
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    Splice().visit(tree)
    return tree.body


def increment(node: ast.AST) -> tuple[str, ast.expr] | None:
    """The name and the signed step of `k += step`, `k -= step`, `k = k + step` or `k = k - step`."""
    match node:
        case ast.AugAssign(ast.Name(name), ast.Add() | ast.Sub() as op, step):
            pass
        case ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(old), ast.Add() | ast.Sub() as op, step)) if old == name:
            pass
        case _:
            return None
    return name, step if isinstance(op, ast.Add) else ast.copy_location(ast.UnaryOp(ast.USub(), step), step)
