"""The options that a band gives isl's AST generator, which ignores any that it does not recognise."""

from __future__ import annotations

from dataclasses import dataclass

import islpy as isl

from polysched.errors import ArgumentError
from polysched.polyhedra.canonical_text import Text, joined, set_text
from polysched.polyhedra.sets import IN, OUT, SET, sets_of, val

LOOP_TYPES = ("atomic", "separate", "unroll")


@dataclass(frozen=True)
class AstOptions:
    """The loop type of each member, or None; the same inside the isolated part; and `isolate[[outer] -> [band]]`."""

    types: tuple[str | None, ...]
    isolated_types: tuple[str | None, ...]
    isolate: isl.Set | None = None

    @staticmethod
    def read(options: isl.UnionSet, members: int) -> AstOptions:
        """Raises `ArgumentError` for an option that isl would ignore."""
        types: list[str | None] = [None] * members
        isolated_types = types.copy()
        isolate = None
        for option in sets_of(options):
            if option.is_wrapping() and option.get_tuple_name() == "isolate" and isolate is None:
                isolate = option
                continue
            chosen, points = types, option
            if option.is_wrapping() and _is_isolated_type(option):
                chosen, points = isolated_types, option.unwrap().range()
            if points.get_tuple_name() not in LOOP_TYPES or points.is_wrapping() or points.dim(SET) != 1:
                raise ArgumentError(
                    f"the tree has the unknown AST option {option}; the options are atomic[x], separate[x], "
                    "unroll[x], [isolate[] -> one of those] and isolate[[outer members] -> [members]]"
                )
            for member in range(members):
                if not points.fix_val(SET, 0, val(member)).is_empty():
                    chosen[member] = points.get_tuple_name()
        return AstOptions(tuple(types), tuple(isolated_types), isolate)

    def fits(self, outer: int) -> bool:
        """Whether the isolated part has the dimensions of this band, under `outer` members of other bands."""
        if self.isolate is None:
            return True
        part = self.isolate.unwrap()
        return (part.dim(IN), part.dim(OUT)) == (outer, len(self.types))

    def text(self) -> str | None:
        """None if there are no options."""
        parts = [Text((), f"{kind}[{n}]") for n, kind in enumerate(self.types) if kind]
        parts += [Text((), f"[isolate[] -> {kind}[{n}]]") for n, kind in enumerate(self.isolated_types) if kind]
        if self.isolate is not None and not self.isolate.is_empty():
            parts.append(set_text(self.isolate))
        return str(joined(parts)) if parts else None


def _is_isolated_type(option: isl.Set) -> bool:
    marker = option.unwrap().domain()
    return not option.has_tuple_name() and marker.get_tuple_name() == "isolate" and not marker.dim(SET)
