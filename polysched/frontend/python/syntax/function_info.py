"""A function's body as it is traced, which of its variables are live where, and what its loops do to them."""

import ast
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from polysched.frontend.python.syntax.ast_helpers import COMPREHENSIONS, Names, assigned, increment, mentions, own_nodes
from polysched.frontend.python.syntax.exits import Exits, Loop
from polysched.frontend.python.syntax.source import Definition

_NONE: Names = frozenset()


def _used(root: ast.AST) -> Names:
    """The names that `root` reads from the scope that it stands in."""
    names: set[str] = set()
    for node in own_nodes([root]):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        elif isinstance(node, ast.FunctionDef | ast.Lambda):
            names |= _used(node.args) | function_info(node).free
        elif isinstance(node, COMPREHENSIONS):
            inner = _NONE.union(*map(_used, ast.iter_child_nodes(node)))
            names |= (inner - assigned(part.target for part in node.generators)) | _used(node.generators[0].iter)
    return frozenset(names)


@lru_cache(maxsize=4096)
def jumps(node: ast.stmt) -> bool:
    """Whether control may leave a statement other than at its end, or by raising."""
    if isinstance(node, ast.If | ast.With):
        return any(map(jumps, node.body + getattr(node, "orelse", [])))
    return isinstance(node, ast.Return | ast.Continue)


def ends_in_raise(block: Sequence[ast.stmt]) -> bool:
    """Whether every path through `block` meets a `raise` at its own level."""
    return isinstance(next((node for node in block if jumps(node) or isinstance(node, ast.Raise)), None), ast.Raise)


def _counter(node: ast.AST) -> str | None:
    """The name in `k += step` or `k = k + step`, unless the step is plainly an element of an array."""
    if (found := increment(node)) is None:
        return None
    name, step = found
    loads = (part for part in ast.walk(step) if isinstance(part, ast.Subscript) and isinstance(part.value, ast.Name))
    return None if any(loads) else name


def _outer_names(body: Sequence[ast.stmt]) -> Names:
    """Those that are declared `global` or `nonlocal`, and are only read or updated as in `u += 1`."""
    nodes = list(own_nodes(body))
    declared = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    if not declared:
        return _NONE
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    stored = (node for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load))
    defined = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.Import | ast.ImportFrom))
    return frozenset(declared) - {node.id for node in stored if node not in updated} - assigned(defined)


class FunctionInfo:
    """A function's `body`, which ends in a return, and its names. Nested functions read the `captured` ones."""

    def __init__(self, node: Definition) -> None:
        end = ast.Return(node.body if isinstance(node, ast.Lambda) else None, lineno=node.lineno)
        self.exits = Exits([] if isinstance(node, ast.Lambda) else node.body)
        self.body = [*self.exits.body, end]
        parameters = {part.arg for part in ast.iter_child_nodes(node.args) if isinstance(part, ast.arg)}
        self.outer = _outer_names(self.body)
        self.locals = (assigned(self.body) | parameters) - self.outer
        self._use = cache(_used)
        self._assigned: dict[Loop, list[str]] = {}
        inner = [part for part in own_nodes(self.body) if isinstance(part, ast.FunctionDef | ast.Lambda)]
        self.captured = _NONE.union(*map(_used, inner))
        # By loop: the names that an iteration may read before it assigns them, and those that may be read after it.
        self.read_first: dict[ast.stmt, Names] = {}
        self.read_after: dict[ast.stmt, Names] = {}
        # By loop: the names that an iteration may leave as they are.
        self.may_keep: dict[ast.stmt, Names] = {}
        self.counters = frozenset(filter(None, map(_counter, own_nodes(self.body))))
        self.free = (self._live(self.body, _NONE, _NONE) | self.captured) - self.locals

    def assigned_in(self, loop: Loop) -> list[str]:
        if loop not in self._assigned:
            self._assigned[loop] = sorted(assigned([loop]) - self.outer)
        return self._assigned[loop]

    def stores_in(self, loop: Loop) -> bool:
        """Whether a loop assigns to a subscript."""
        return any(isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) for node in own_nodes(loop.body))

    def _live(self, block: Sequence[ast.stmt], live: Names, on_continue: Names) -> Names:
        """The names that are live before `block`, from those that are live wherever it leads."""
        for node in reversed(block):
            match node:
                case ast.If():
                    sides = (self._live(side, live, on_continue) for side in (node.body, node.orelse))
                    live = self._use(node.test).union(*sides)
                case ast.For() | ast.While():
                    targets, head = ([node.target], node.iter) if isinstance(node, ast.For) else ([], node.test)
                    if node not in self.read_first:
                        own = assigned(node.body)
                        self.may_keep[node] = self._live(node.body, own, own) - assigned(targets)
                        first = self._live(node.body, _NONE, _NONE) - assigned(targets)
                        self.read_first[node] = first.union(*map(self._use, targets or [head]))
                    self.read_after[node], again = live, live | self.read_first[node]
                    self._live(node.body, again, again)
                    live = again | self._use(head)
                case ast.With():
                    live = self._live(node.body, live, on_continue).union(*map(self._use, node.items))
                case ast.Continue():
                    live = on_continue
                case ast.Return() | ast.Raise():
                    live = self._use(node)
                case ast.AnnAssign(value=None):
                    pass
                case _:
                    live = (live - assigned([node])) | self._use(node)
        return live


@lru_cache(maxsize=1024)
def function_info(node: Definition) -> FunctionInfo:
    return FunctionInfo(node)


class ListUses(NamedTuple):
    """The functions that take a list, and whether an item `is_picked` from it, and it `is_returned`."""

    takers: list[ast.expr]
    is_picked: bool
    is_returned: bool


@lru_cache(maxsize=1024)
def appended(info: FunctionInfo, loop: ast.For) -> dict[str, ListUses]:
    """The lists that get at most one item in an iteration of `loop`, and their uses after it.

    Such a list is made in the loop's own block, and the function has no other use for it.
    """
    if not (owners := _appending(loop.body, in_branches=True)):
        return {}
    blocks = (getattr(node, field, []) for node in own_nodes(info.body) for field in ("body", "orelse"))
    block = next((each for each in blocks if isinstance(each, list) and loop in each), info.body)
    before, after = block[: block.index(loop)], block[block.index(loop) + 1 :]
    counts = mentions(info.body)
    later_calls = [node for node in own_nodes(after) if isinstance(node, ast.Call) and node.args]
    found = {}
    for name in owners:
        takers = [call.func for call in later_calls if getattr(call.args[0], "id", None) == name]
        picks = sum(_picks_from(node, name) for node in own_nodes(after))
        returns = sum(_times_held(node.value, name) for node in own_nodes(after) if isinstance(node, ast.Return))
        if any(_makes(node, name) for node in before) and counts[name] == 2 + len(takers) + picks + returns > 2:
            found[name] = ListUses(takers, picks > 0, returns > 0)
    return found


def _picks_from(node: ast.AST, name: str) -> bool:
    """Whether it is `name[-1]` or the like."""
    match node:
        case ast.Subscript(ast.Name(owner), ast.Constant(int()) | ast.UnaryOp(ast.USub(), ast.Constant()), ast.Load()):
            return owner == name
    return False


def _times_held(node: ast.expr | None, name: str) -> int:
    """How often it is the variable itself, or a tuple, a list or a dict that is written out holds that."""
    if isinstance(node, ast.Tuple | ast.List | ast.Dict):
        return sum(_times_held(item, name) for item in (node.values if isinstance(node, ast.Dict) else node.elts))
    return isinstance(node, ast.Name) and node.id == name


def always_appends(loop: ast.For, name: str) -> bool:
    """Whether a list that is `appended` gets its item in every iteration."""
    return name in _appending(loop.body, in_branches=False) and not any(map(jumps, loop.body))


def _appending(block: list[ast.stmt], in_branches: bool) -> list[str]:
    names = []
    for node in block:
        match node:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"))):
                names.append(name)
            case ast.If() if in_branches:
                names += _appending(node.body + node.orelse, in_branches)
    return names


def _makes(node: ast.stmt, name: str) -> bool:
    """Whether a statement gives `name` a new list."""
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            pairs = list(zip(targets, values, strict=True))
        case ast.Assign([target], value):
            pairs = [(target, value)]
        case _:
            return False
    return any(getattr(target, "id", None) == name and isinstance(value, ast.List) for target, value in pairs)


@lru_cache(maxsize=1024)
def only_summed(loop: Loop) -> frozenset[str]:
    """The names that a loop has no use for but to add to them, or subtract from them."""
    counts, in_sums = mentions([loop]), Counter[str]()
    for node in ast.walk(loop):
        match node:
            case ast.AugAssign(ast.Name(name), ast.Add() | ast.Sub()):
                in_sums[name] += 1
            case ast.Assign([ast.Name(name)], first):
                while isinstance(first, ast.BinOp) and isinstance(first.op, ast.Add | ast.Sub):
                    first = first.left
                in_sums[name] += 2 * (isinstance(first, ast.Name) and first.id == name)
    return frozenset(name for name, count in in_sums.items() if count == counts[name])
