"""Whether a nest's outermost loop has to stay there, found without isl's scheduler.

A parallel outer loop would be an affine function of each statement's instances that is equal at the two ends of every
dependence. That asks only for linear equations in its coefficients, where the scheduler takes seconds over an integer
program to learn the same:

    S[t, i] -> T[t, i]              a*t + b*i + c = d*t + e*i + f
    T[t, i] -> S[t + 1, any]        d*t + e*i + f = a*(t + 1) + b*any + c           so a = b = d = e = 0
"""

from collections.abc import Mapping, Sequence

import islpy as isl

from polysched.model.affine import to_set
from polysched.model.index import TRUE, Index, all_of, equal, index, total
from polysched.model.state import State
from polysched.model.tree import Loop
from polysched.polyhedra.context import CONTEXT
from polysched.polyhedra.names import unescape
from polysched.polyhedra.sets import IN, OUT, PARAM, SET, integer
from polysched.process.libraries import nx

# The scheduler is quick on a smaller cycle.
FEWEST_STATEMENTS = 8


def is_time_loop(state: State, pieces: Sequence[isl.Map]) -> bool:
    """Whether the tree is a loop over each statement's first iterator, around a long cycle with no parallel loop."""
    if not isinstance(loop := state.tree, Loop) or len(loop.dims) > 1 or len(state.statements) < FEWEST_STATEMENTS:
        return False
    for name, statement in state.statements.items():
        value = loop.dims[0][name]
        if [n for n in range(len(statement.iterators)) if value.involves_dims(IN, n, 1)] != [0]:
            return False
    ends = [(unescape(x.get_tuple_name(IN) or ""), unescape(x.get_tuple_name(OUT) or "")) for x in pieces]
    cycle = max(nx.strongly_connected_components(nx.DiGraph(ends)), key=len, default=set())
    if len(cycle) < max(FEWEST_STATEMENTS, len(state.statements) / 2):
        return False
    links = [(*pair, piece) for pair, piece in zip(ends, pieces, strict=True) if cycle.issuperset(pair)]
    return not _has_parallel_loop({name: state.statements[name].domain for name in sorted(cycle)}, links)


def _has_parallel_loop(domains: Mapping[str, isl.Set], links: Sequence[tuple[str, str, isl.Map]]) -> bool:
    """Whether some function that agrees along all the `links` takes several values on one of the deepest domains."""
    sizes = isl.Space.params_alloc(CONTEXT, 0)
    for space in (*(x.get_space() for x in domains.values()), *(piece.get_space() for _, _, piece in links)):
        sizes = sizes.align_params(space)
    # A statement's unknowns: a constant, and a coefficient for each size and each iterator.
    common, unknowns = 1 + sizes.dim(PARAM), dict[str, list[str]]()
    for number, (name, domain) in enumerate(domains.items()):
        unknowns[name] = [f"u{number}_{n}" for n in range(common + domain.dim(SET))]

    def value(statement: str, point: Sequence[int]) -> Index:
        return total(index(unknown) * factor for unknown, factor in zip(unknowns[statement], point, strict=True))

    equations = set()
    for source, sink, piece in links:
        middle = common + piece.dim(IN)
        for pair in _spanning(piece.align_params(sizes).wrap().flatten()):
            equations.add(equal(value(source, pair[:middle]), value(sink, pair[:common] + pair[middle:])))
    every = [unknown for some in unknowns.values() for unknown in some]
    functions = to_set(all_of(TRUE, *sorted(equations, key=str)), None, every)

    steps = {name: _spanning(domain.align_params(sizes), only_steps=True) for name, domain in domains.items()}
    deepest = max(map(len, steps.values()))
    changes = (value(name, step) for name, some in steps.items() if len(some) == deepest for step in some)
    return any(not functions.is_subset(to_set(equal(change, 0), None, every)) for change in changes)


def _spanning(points: isl.Set, only_steps: bool = False) -> list[list[int]]:
    """Vectors `[1, sizes, coordinates]` that span the points, or else the steps between points at the same sizes."""
    hull = points.remove_divs().affine_hull().remove_divs()
    equations = hull.equalities_matrix(isl.dim_type.cst, PARAM, SET, isl.dim_type.div)
    dropped = 1 + points.dim(PARAM) if only_steps else 0
    basis = equations.drop_cols(0, dropped).right_kernel()
    columns = ([integer(basis.get_element_val(row, n)) for row in range(basis.rows())] for n in range(basis.cols()))
    return [[0] * dropped + column for column in columns]
