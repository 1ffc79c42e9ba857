"""Text for isl's objects that is the same in every process, and the same again after isl has read it back.

isl prints the members of a union in the order of a hash table, keeps whatever parameters an object has met, reorders
pieces in place, and simplifies as it reads. So pieces are printed one by one and sorted, and each object is printed
and read until it stops changing.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import islpy as isl

from polysched.polyhedra.context import CONTEXT
from polysched.polyhedra.sets import PARAM, dimension_names

# Text settles in one or two rounds. The limit only guards against a form that keeps growing.
_ROUNDS = 16

_Object = TypeVar("_Object", isl.Set, isl.PwAff)


@dataclass(frozen=True)
class Text:
    """`[parameters] -> { body }`"""

    parameters: tuple[str, ...]
    body: str

    def __str__(self) -> str:
        return f"{parameter_list([self])}{{ {self.body} }}"


def parameter_list(texts: Iterable[Text]) -> str:
    """`[M, N] -> ` for the parameters of all of `texts`, or nothing if they have none."""
    names = sorted({name for text in texts for name in text.parameters})
    return f"[{', '.join(names)}] -> " if names else ""


def joined(texts: Iterable[Text]) -> Text:
    """The union of sets, or of functions on different spaces."""
    texts = list(texts)
    parameters = sorted({name for text in texts for name in text.parameters})
    return Text(tuple(parameters), "; ".join(text.body for text in texts))


def printed(found: _Object) -> Text:
    """isl's own text, with only the parameters that matter, in order of name."""
    found = found.drop_unused_params()
    present = [name or "" for name in dimension_names(found.get_space(), PARAM)]
    if (names := sorted(present)) != present:
        model = isl.Space.params_alloc(CONTEXT, len(names))
        for position, name in enumerate(names):
            model = model.set_dim_name(PARAM, position, name)
        found = found.align_params(model)
    texts = map(str, _pieces(found) or [found])
    return Text(tuple(names), "; ".join(sorted(text[text.index("{") + 1 : text.rindex("}")].strip() for text in texts)))


def _pieces(found: isl.Set | isl.PwAff) -> list[object]:
    """The pieces, if there may be several."""
    if isinstance(found, isl.Set):
        return list(found.get_basic_sets()) if found.n_basic_set() > 1 else []
    if found.isa_aff():
        return []
    return [isl.PwAff.alloc(where, value) for where, value in found.get_pieces()]


def settled(text: Text, round_trip: Callable[[Text], Text]) -> Text:
    """Where repeating `round_trip` leads. If that is a cycle, it is the same member of it from wherever one starts."""
    seen = [text]
    while (text := round_trip(text)) not in seen and len(seen) < _ROUNDS:
        seen.append(text)
    return min(seen[seen.index(text) :], key=str) if text in seen else text


def set_text(points: isl.Set) -> Text:
    return _settled_set(printed(points))


def function_text(function: isl.PwAff) -> Text:
    """Where the function has one piece, its domain is left out: filters say which instances there are."""
    return _settled_function(printed(unrestricted(function)))


def unrestricted(function: isl.PwAff) -> isl.PwAff:
    """A function of one piece, on the whole of its space. One of several pieces stays as it is."""
    if function.n_piece() != 1 or function.isa_aff():
        return function
    return isl.PwAff.from_aff(function.get_pieces()[0][1])


@lru_cache(maxsize=8192)
def _settled_set(text: Text) -> Text:
    return settled(text, lambda text: printed(isl.Set(str(text)).detect_equalities().coalesce()))


@lru_cache(maxsize=8192)
def _settled_function(text: Text) -> Text:
    return settled(text, lambda text: printed(unrestricted(isl.PwAff(str(text)))))
