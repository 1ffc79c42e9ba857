"""Give isl's objects the names that the model gives their statement, its iterators and the sizes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

import islpy as isl

from polysched.model.affine import set_space
from polysched.model.statements import Statement
from polysched.polyhedra.names import escape, unescape
from polysched.polyhedra.sets import IN, PARAM, SET, dimension_names

_Object = TypeVar("_Object", isl.Set, isl.Map, isl.PwAff)


@lru_cache(maxsize=4096)
def _id(name: str) -> isl.Id:
    """The id that isl's parser makes for the escaped name. `isl.Id(name)` is a different one."""
    return set_space(name, ()).get_tuple_id(SET)


def with_escaped_sizes(found: _Object) -> _Object:
    """`found` with no parameter that it does not use, and with each other spelled as `names.escape` does."""
    found = found.drop_unused_params()
    for position, name in enumerate(dimension_names(found.get_space(), PARAM)):
        if name and escape(unescape(name)) != name:
            found = found.set_dim_id(PARAM, position, _id(unescape(name)))
    return found


def renamed_set(points: isl.Set, name: str, iterators: Sequence[str]) -> isl.Set:
    for position, iterator in enumerate(iterators):
        points = points.set_dim_id(SET, position, _id(iterator))
    return points.set_tuple_id(_id(name))


def named_set(points: isl.Set, statement: Statement) -> isl.Set:
    return renamed_set(points, statement.name, statement.iterators)


def named_function(function: isl.PwAff, statement: Statement) -> isl.PwAff:
    for position, iterator in enumerate(statement.iterators):
        function = function.set_dim_id(IN, position, _id(iterator))
    return function.set_tuple_id(IN, _id(statement.name))
