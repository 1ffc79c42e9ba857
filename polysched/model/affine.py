"""Between `Index` expressions and isl's sets and functions. Names are escaped on the way in and restored on return."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce

import islpy as isl

from polysched.model.index import (
    CONDITIONS,
    Atom,
    Call,
    Index,
    Operator,
    at_least,
    call,
    equal,
    index,
    less,
    total,
)
from polysched.polyhedra.context import CONTEXT
from polysched.polyhedra.names import escape, unescape
from polysched.polyhedra.sets import IN, OUT, PARAM, SET, dimension_names, integer, to_parameters, val


def set_space(name: str | None, iterators: Sequence[str], sizes: Iterable[str] = ()) -> isl.Space:
    """`[sizes] -> { name[iterators] }`"""
    return _set_space(name, tuple(iterators), tuple(sizes))


# Sets are not kept in this way: isl simplifies them in place, so their form would depend on earlier programs.
@lru_cache(maxsize=1024)
def _set_space(name: str | None, iterators: tuple[str, ...], sizes: tuple[str, ...]) -> isl.Space:
    space = with_sizes(isl.Space.set_alloc(CONTEXT, 0, len(iterators)), sizes)
    for position, iterator in enumerate(iterators):
        space = space.set_dim_name(SET, position, escape(iterator))
    return space if name is None else space.set_tuple_name(SET, escape(name))


def with_sizes(space: isl.Space, sizes: Iterable[str]) -> isl.Space:
    for size in sizes:
        if space.find_dim_by_name(PARAM, escape(size)) < 0:
            position = space.dim(PARAM)
            space = space.add_dims(PARAM, 1).set_dim_name(PARAM, position, escape(size))
    return space


def as_affine(value: Index) -> Index:
    """`value` with a parameter for each product or quotient that isl cannot hold. What holds for any, holds for it."""

    def parameter(atom: Atom) -> Index | None:
        return None if index(atom).is_affine else index(f"@{index(atom)}")

    return value if value.is_affine else value.rewrite(parameter)


def to_function(value: Index, name: str | None, iterators: Sequence[str]) -> isl.PwAff:
    """`{ name[iterators] -> [value] }`, for an affine `value`. Its other variables become parameters."""
    return _Builder(value.variables, name, iterators).function(value)


def to_set(condition: Index, name: str | None, iterators: Sequence[str]) -> isl.Set:
    """`{ name[iterators] : condition }`, for an affine `condition`. Its other variables become parameters."""
    return _Builder(condition.variables, name, iterators).set(condition)


def to_map(values: Sequence[Index], name: str | None, iterators: Sequence[str]) -> isl.Map:
    """`{ name[iterators] -> [values] }`, for affine `values`. Their other variables become parameters."""
    builder = _Builder(frozenset().union(*(value.variables for value in values)), name, iterators)
    functions = isl.MultiPwAff.zero(builder.space.from_domain().add_dims(OUT, len(values)))
    for position, value in enumerate(values):
        functions = functions.set_pw_aff(position, builder.function(value))
    return isl.Map.from_pw_multi_aff(isl.PwMultiAff.from_multi_pw_aff(functions))


def to_sizes(condition: Index) -> isl.Set:
    """`{ : condition }`"""
    return to_set(condition, None, ()).params()


class _Builder:
    def __init__(self, variables: frozenset[str], name: str | None, iterators: Sequence[str]) -> None:
        sizes = sorted(variables.difference(iterators))
        self.space = set_space(name, iterators, sizes)
        self.zero = isl.Aff.zero_on_domain(isl.LocalSpace.from_space(self.space))
        self.place = {size: (PARAM, n) for n, size in enumerate(sizes)}
        self.place |= {iterator: (IN, n) for n, iterator in enumerate(iterators)}

    def function(self, value: Index) -> isl.PwAff:
        linear = self.zero.set_constant_val(val(value.constant))
        for atom, factor in value.terms:
            if isinstance(atom, str):
                linear = linear.set_coefficient_val(*self.place[atom], val(factor))
        calls = (self.called(atom).scale_val(val(factor)) for atom, factor in value.terms if isinstance(atom, Call))
        return reduce(isl.PwAff.add, calls, isl.PwAff.from_aff(linear))

    def called(self, atom: Call) -> isl.PwAff:
        if atom.operator in CONDITIONS:
            return self.set(index(atom)).indicator_function()
        if atom.operator == "select":
            holds = self.set(atom.operands[0])
            then, otherwise = map(self.function, atom.operands[1:])
            return then.intersect_domain(holds).union_add(otherwise.subtract_domain(holds))
        if atom.operator in ("min", "max"):
            return reduce(isl.PwAff.min if atom.operator == "min" else isl.PwAff.max, map(self.function, atom.operands))
        dividend, divisor = atom.operands
        assert atom.operator != "mul" and divisor.is_constant, f"{atom.text} is not affine"
        if atom.operator == "mod":
            return self.function(dividend).mod_val(val(divisor.constant))
        return self.function(dividend).scale_down_val(val(divisor.constant)).floor()

    def set(self, condition: Index) -> isl.Set:
        match condition.atom:
            case Call("ge", (value,)):
                return self.function(value).nonneg_set()
            case Call("eq", (value,)):
                return self.function(value).zero_set()
            case Call("not", (inner,)):
                return self.set(inner).complement()
            case Call("and", operands):
                return reduce(isl.Set.intersect, map(self.set, operands))
            case Call("or", operands):
                return reduce(isl.Set.union, map(self.set, operands)).coalesce()
        return self.function(condition).non_zero_set()


def from_function(function: isl.PwAff, iterators: Sequence[str] = ()) -> Index:
    """The value of an integer function of `iterators`. Outside the function's domain it means nothing."""
    if function.n_piece() == 0:
        return index(0)
    if function.n_piece() == 1:
        piece = function.get_pieces()[0][1]
        if (linear := _linear(piece, iterators)) is not None:
            return linear
        if piece.get_denominator_val().is_one():
            function = isl.PwAff.from_aff(piece)
    if not function.get_domain_space().is_params():
        for position, name in enumerate(iterators[: function.dim(IN)]):
            function = function.set_dim_id(IN, position, isl.Id.read_from_str(CONTEXT, escape(name)))
        count = min(len(iterators), function.dim(IN))
        function = function.move_dims(PARAM, function.dim(PARAM), IN, 0, count).project_domain_on_params()
    return from_ast(isl.AstBuild.from_context(function.domain()).expr_from_pw_aff(function))


def _linear(function: isl.Aff, iterators: Sequence[str]) -> Index | None:
    """Most functions are plain sums, which can be read off many times faster than isl's AST builder spells them."""
    if function.dim(isl.dim_type.div) or not function.get_denominator_val().is_one():
        return None
    terms = [(name, function.get_coefficient_val(PARAM, n)) for n, name in enumerate(size_names(function.get_space()))]
    terms += [(name, function.get_coefficient_val(IN, n)) for n, name in enumerate(iterators[: function.dim(IN)])]
    parts = (index(name) * integer(factor) for name, factor in terms if not factor.is_zero())
    return total(parts) + integer(function.get_constant_val())


def from_points(points: isl.Set) -> list[Index]:
    """The coordinates of the one point that `points` holds for each value of its parameters."""
    point = points.detect_equalities().lexmin_pw_multi_aff().coalesce()
    if point.n_piece() == 0:
        return [index(0)] * points.dim(SET)
    return [from_function(point.get_pw_aff(n).coalesce()) for n in range(points.dim(SET))]


def from_set(points: isl.Set, iterators: Sequence[str] = (), known: isl.Set | None = None) -> Index:
    """The condition that `iterators` lie in `points`, given that they lie in `known`."""

    def flat(region: isl.Set) -> isl.Set:
        if region.is_params():
            return region
        return to_parameters(isl.Map.from_domain(region), [escape(name) for name in iterators]).params()

    points = flat(points)
    context = isl.Set.universe(points.get_space()) if known is None else flat(known).align_params(points.get_space())
    points = points.align_params(context.get_space()).compute_divs().coalesce()
    return from_ast(isl.AstBuild.from_context(context).expr_from_set(points))


def iterator_names(points: isl.Set) -> list[str | None]:
    return [name and unescape(name) for name in dimension_names(points.get_space(), SET)]


def size_names(space: isl.Space) -> list[str]:
    return [unescape(name) for name in dimension_names(space, PARAM) if name]


_OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(("div", "fdiv_q", "pdiv_q"), "div"),
    **dict.fromkeys(("pdiv_r", "zdiv_r"), "mod"),  # zdiv_r is only ever compared with zero.
    **dict.fromkeys(("and_", "and_then"), "and"),
    **dict.fromkeys(("or_", "or_else"), "or"),
    **dict.fromkeys(("cond", "select"), "select"),
    "min": "min",
    "max": "max",
    "mul": "mul",
}


def from_ast(expression: isl.AstExpr) -> Index:
    kind = isl.ast_expr_type(expression.get_type())
    if kind == isl.ast_expr_type.id:
        name: Atom = unescape(expression.get_id().get_name())
        return index(name)
    if kind == isl.ast_expr_type.int:
        return index(integer(expression.get_val()))
    operands = [from_ast(expression.get_op_arg(n)) for n in range(expression.get_op_n_arg())]
    match isl.ast_expr_op_type(expression.get_op_type()).name:
        case "add":
            return operands[0] + operands[1]
        case "sub":
            return operands[0] - operands[1]
        case "minus":
            return -operands[0]
        case "eq":
            return equal(*operands)
        case "ge":
            return at_least(*operands)
        case "le":
            return at_least(*reversed(operands))
        case "lt":
            return less(*operands)
        case "gt":
            return less(*reversed(operands))
        case other:
            return call(_OPERATORS[other], *operands)
