"""Small states to put under schedule trees, and the order in which isl's own AST runs a tree."""

import islpy as isl

from polysched.isl_tree.import_tree import import_tree
from polysched.model.affine import iterator_names, size_names
from polysched.model.arrays import Array, dense_strides
from polysched.model.dtypes import FLOAT32
from polysched.model.expressions import Element, constant
from polysched.model.index import index
from polysched.model.signature import ConstantResult, Signature
from polysched.model.sizes import Sizes
from polysched.model.state import State
from polysched.model.statements import Assign, Statement
from polysched.model.tree import NOTHING
from polysched.polyhedra.names import unescape
from polysched.polyhedra.sets import sets_of


def state_of(domain, reads=None):
    """Each statement of `domain` writes its own array at its iterators, plus the offsets in `reads[name]` if any.

    The statements run one after another in order of name, each in lexicographic order.
    """
    domain = isl.UnionSet(domain) if isinstance(domain, str) else domain
    statements, arrays = {}, {}
    for points in sets_of(domain):
        name = unescape(points.get_tuple_name())
        iterators = tuple(found or f"i{n}" for n, found in enumerate(iterator_names(points)))
        shape = (index(1000),) * len(iterators)
        arrays[name] = Array(name, FLOAT32, shape, dense_strides(shape))
        value = constant(1, FLOAT32)
        if reads and name in reads:
            value = Element(FLOAT32, name, tuple(index(i) + n for i, n in zip(iterators, reads[name], strict=True)))
        target = Element(FLOAT32, name, tuple(map(index, iterators)))
        statements[name] = Statement(name, iterators, points, Assign(target, value))
    sizes = Sizes(tuple(size_names(domain.get_space())))
    bare = State(Signature("f", (), ConstantResult(None)), sizes, arrays, statements, NOTHING)
    return import_tree(isl.Schedule.from_domain(domain), bare).as_source()


def ast_order(tree, sizes):
    """`(statement name, point)` for each call in the AST that isl generates for `tree`, run at `sizes`."""
    tree = isl.Schedule(tree) if isinstance(tree, str) else tree
    fixed = " and ".join(f"{name} = {value}" for name, value in sizes.items())
    build = isl.AstBuild.from_context(isl.Set(f"[{', '.join(sizes)}] -> {{ : {fixed} }}"))
    calls = []
    _run(build.node_from_schedule(tree), dict(sizes), calls)
    return calls


def _run(node, values, calls):
    kind = isl.ast_node_type(node.get_type())
    if kind == isl.ast_node_type.for_:
        name = node.for_get_iterator().get_id().get_name()
        inner = {**values, name: _value(node.for_get_init(), values)}
        while _value(node.for_get_cond(), inner):
            _run(node.for_get_body(), inner, calls)
            inner[name] += _value(node.for_get_inc(), inner)
    elif kind == isl.ast_node_type.if_:
        if _value(node.if_get_cond(), values):
            _run(node.if_get_then_node(), values, calls)
        elif node.if_has_else_node():
            _run(node.if_get_else_node(), values, calls)
    elif kind == isl.ast_node_type.block:
        children = node.block_get_children()
        for n in range(len(children)):
            _run(children.get_at(n), values, calls)
    elif kind == isl.ast_node_type.mark:
        _run(node.mark_get_node(), values, calls)
    else:
        call = node.user_get_expr()
        point = tuple(_value(call.get_op_arg(n), values) for n in range(1, call.get_op_n_arg()))
        calls.append((unescape(call.get_op_arg(0).get_id().get_name()), point))


_OPERATORS = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "minus": lambda a: -a,
    "eq": lambda a, b: a == b,
    "le": lambda a, b: a <= b,
    "lt": lambda a, b: a < b,
    "ge": lambda a, b: a >= b,
    "gt": lambda a, b: a > b,
    "min": min,
    "max": max,
    **dict.fromkeys(("div", "fdiv_q", "pdiv_q"), lambda a, b: a // b),
    **dict.fromkeys(("pdiv_r", "zdiv_r"), lambda a, b: a % b),
    **dict.fromkeys(("and_", "and_then"), lambda a, b: a and b),
    **dict.fromkeys(("or_", "or_else"), lambda a, b: a or b),
    **dict.fromkeys(("cond", "select"), lambda a, b, c: b if a else c),
}


def _value(expression, values):
    kind = isl.ast_expr_type(expression.get_type())
    if kind == isl.ast_expr_type.int:
        return expression.get_val().to_python()
    if kind == isl.ast_expr_type.id:
        return values[expression.get_id().get_name()]
    operands = (_value(expression.get_op_arg(n), values) for n in range(expression.get_op_n_arg()))
    return _OPERATORS[isl.ast_expr_op_type(expression.get_op_type()).name](*operands)
