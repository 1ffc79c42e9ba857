"""Expressions and statements in NumPy's notation."""

from collections import Counter
from collections.abc import Iterator, Sequence

from polysched.model.dtypes import ACCUMULATORS, BOOL, is_float
from polysched.model.expressions import Apply, Checked, Constant, Element, Expression, IndexValue, Scalar, postorder
from polysched.model.index import TRUE, Call, Index
from polysched.model.statements import Assign, Barrier, Body, Opaque, Statement
from polysched.polyhedra.names import fresh

# How tightly Python's operators bind. An operand that binds less tightly than its place needs gets brackets.
_LOOSE, _COMPARISON, _OR, _XOR, _AND, _SHIFT, _SUM, _PRODUCT, _UNARY, _POWER, _ATOM = range(11)

_INFIX = {
    "less": ("<", _COMPARISON),
    "less_equal": ("<=", _COMPARISON),
    "greater": (">", _COMPARISON),
    "greater_equal": (">=", _COMPARISON),
    "equal": ("==", _COMPARISON),
    "not_equal": ("!=", _COMPARISON),
    "bitwise_or": ("|", _OR),
    "bitwise_xor": ("^", _XOR),
    "bitwise_and": ("&", _AND),
    "left_shift": ("<<", _SHIFT),
    "right_shift": (">>", _SHIFT),
    "add": ("+", _SUM),
    "subtract": ("-", _SUM),
    "multiply": ("*", _PRODUCT),
    "scalar_multiply": ("*", _PRODUCT),
    "divide": ("/", _PRODUCT),
    "floor_divide": ("//", _PRODUCT),
    "remainder": ("%", _PRODUCT),
    "power": ("**", _POWER),
}
_PREFIX = {"negative": "-", "positive": "+", "invert": "~"}

# Text, or an operand and how tightly it has to bind.
_Piece = str | tuple[Expression, int]


def expression_text(expression: Expression) -> str:
    """One line, whose length is linear in the graph: what is used twice is named at its first use, `(t := ...)`."""
    return _line([(expression, _LOOSE)])


def statement_text(statement: Statement) -> str:
    """What one instance does, on one line."""
    return body_text(statement.body)


def condition_text(condition: Index, variables: Sequence[str] = ()) -> str:
    """A condition with few brackets. Each comparison has the last of `variables` that it uses on its left."""
    match condition.atom:
        case Call("and" | "or" as operator, operands):
            texts = []
            for operand in operands:
                text = condition_text(operand, variables)
                is_or = isinstance(operand.atom, Call) and operand.atom.operator == "or"
                texts.append(f"({text})" if is_or and operator == "and" else text)
            return f" {operator} ".join(texts)
        case Call("ge" | "eq" as operator, (value,)):
            factors = dict(value.terms)
            leading = next((factors[name] for name in reversed(variables) if name in factors), max(factors.values()))
            if operator == "eq":
                return "{} == {}".format(*(value if leading > 0 else -value).sides())
            return "{} >= {}".format(*value.sides()) if leading > 0 else "{} < {}".format(*(-value - 1).sides())
    return str(condition)


def body_text(body: Body) -> str:
    if isinstance(body, Assign):
        return _line(_assignment(body))
    if isinstance(body, Barrier):
        return f"barrier({body.reason!r})"
    if not isinstance(body, Opaque):
        return str(body)
    pieces: list[_Piece] = [f"opaque({' '.join(body.code.split())!r}"]
    for reference in body.references:
        value = reference.value
        if (value if isinstance(value, str) else _simple(value)) != reference.name:
            pieces += [f", {reference.name}=", value if isinstance(value, str) else (value, _LOOSE)]
    return _line([*pieces, ")"])


def _assignment(body: Assign) -> list[_Piece]:
    target, value = body.target, body.value
    head = [*([] if target.guard == TRUE else [f"if {condition_text(target.guard)}: "]), *_element(target)]
    if isinstance(value, Apply) and value.operation in _INFIX and value.operands[0] is target:
        symbol, level = _INFIX[value.operation]
        if level != _COMPARISON:
            return [*head, f" {symbol}= ", (value.operands[1], _LOOSE)]
    return [*head, " = ", (value, _LOOSE)]


def _line(pieces: list[_Piece]) -> str:
    roots = [piece[0] for piece in pieces if isinstance(piece, tuple)]
    forms = {node: _form(node) for node in postorder(roots)}
    uses = Counter(_reached(roots, forms))
    taken = {name for node in forms for name in _names(node)}
    names: dict[Expression, str] = {}
    text, stack = [], pieces[::-1]
    while stack:
        if isinstance(piece := stack.pop(), str):
            text.append(piece)
            continue
        node, needed = piece
        parts, level = forms[node]
        if node in names:
            parts = [names[node]]
        elif uses[node] > 1 and node.children:
            names[node] = fresh(f"t{len(names)}", taken, "_")
            parts = [f"({names[node]} := ", *parts, ")"]
        elif level < needed:
            parts = ["(", *parts, ")"]
        stack += reversed(parts)
    return "".join(text)


def _reached(roots: list[Expression], forms: dict[Expression, tuple[list[_Piece], int]]) -> Iterator[Expression]:
    """Each node as often as it is an operand of something that is shown."""
    stack, seen = list(roots), set()
    while stack:
        yield (node := stack.pop())
        if node not in seen:
            seen.add(node)
            stack += [part[0] for part in forms[node][0] if isinstance(part, tuple)]


def _names(node: Expression) -> frozenset[str]:
    if isinstance(node, Element):
        return frozenset({node.array}).union(*(s.variables for s in node.subscripts if isinstance(s, Index)))
    return node.value.variables if isinstance(node, IndexValue) else frozenset({_simple(node)})


def _simple(node: Expression) -> str:
    """The text of a node that has no operands."""
    if isinstance(node, Constant):
        if is_float(node.dtype) and node.dtype.itemsize == 2:
            return str(float(f"{float(node.value):.5g}"))
        return str(bool(node.value) if node.dtype == BOOL else node.value)
    return node.name if isinstance(node, Scalar) else str(node.value) if isinstance(node, IndexValue) else ""


def _form(node: Expression) -> tuple[list[_Piece], int]:
    """The node's text around its operands, and how tightly it binds."""
    match node:
        case Element(guard=guard) if guard == TRUE:
            return _element(node), _ATOM
        case Element(guard=guard):
            return ["(", *_element(node), f" if {condition_text(guard)} else 0)"], _ATOM
        case Checked(value=value):
            return ["checked(", (value, _LOOSE), ")"], _ATOM
        case Apply(operation=operation, operands=(left, right)) if operation in _INFIX:
            symbol, level = _INFIX[operation]
            return [(left, level + (level in (_COMPARISON, _POWER))), f" {symbol} ", (right, level + 1)], level
        case Apply(operation=operation, operands=(operand,)) if operation in _PREFIX:
            return [_PREFIX[operation], (operand, _POWER)], _UNARY
        case Apply(dtype, "real" | "imag" | "view" as attribute, (operand,)):
            return [(operand, _ATOM), f".view({dtype.name})" if attribute == "view" else f".{attribute}"], _ATOM
        case Apply(operation=operation, operands=operands):
            name = ACCUMULATORS.get(node.dtype, node.dtype.name) if operation == "cast" else operation
            return [f"{name}(", *_listed([(operand, _LOOSE) for operand in operands]), ")"], _ATOM
    text = _simple(node)
    if isinstance(node, IndexValue) and not node.value.is_constant and not isinstance(node.value.atom, str):
        return [text], _LOOSE
    return [text], _UNARY if text.startswith("-") else _ATOM


def _element(element: Element) -> list[_Piece]:
    subscripts: list[_Piece] = [str(s) if isinstance(s, Index) else (s, _LOOSE) for s in element.subscripts]
    return [f"{element.array}[", *(_listed(subscripts) or ["()"]), "]"]


def _listed(items: list[_Piece]) -> list[_Piece]:
    return [piece for item in items for piece in (", ", item)][1:]
