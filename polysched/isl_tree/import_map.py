"""A map from instances to points in time, as a tree: a dimension of constants is a sequence, any other a loop."""

from collections.abc import Mapping

import islpy as isl

from polysched.errors import ArgumentError
from polysched.isl_tree.tree_builder import MAX_DEPTH, Parts, StatementPart, TreeBuilder, functions_of
from polysched.model.tree import Node, sequence
from polysched.polyhedra.sets import IN, OUT, integer, maps_of, val

Times = Mapping[str, tuple[isl.PwAff, ...]]


class MapReader(TreeBuilder):
    def read(self, schedule: isl.UnionMap) -> Node:
        relations = maps_of(schedule)
        length = max((relation.dim(OUT) for relation in relations), default=0)
        if length > MAX_DEPTH:
            raise ArgumentError(f"the schedule has {length} dimensions; the limit is {MAX_DEPTH}")
        by_statement: dict[str, isl.Map] = {}
        for relation in relations:
            name = self.name_of(relation.get_space().domain(), "the schedule")
            domain = self.statement(name, relation.dim(IN), "the schedule").domain
            relation = _padded(self.sized(relation, "the schedule"), length).set_tuple_id(IN, domain.get_tuple_id())
            by_statement[name] = by_statement[name].union(relation) if name in by_statement else relation
        parts, times = {}, {}
        for name, relation in by_statement.items():
            domain = self.state.statements[name].domain
            # Restricting the map first would let isl rewrite its functions with the domain's equalities.
            if not relation.is_single_valued():
                relation = self.single_valued(name, relation.intersect_domain(domain), "The map gives it two times.")
            timed = domain if domain.is_subset(relation.domain()) else domain.intersect(relation.domain())
            parts[name] = StatementPart(timed)
            times[name] = functions_of(relation)
        present = {name: part for name, part in parts.items() if not part.instances.is_empty()}
        return self.finish(self._below(present, times, 0, length), "The map gives it no time.")

    def _below(self, parts: Parts, times: Times, dimension: int, length: int) -> Node:
        if dimension == length or not parts:
            return self.leaves(parts)
        functions = {name: times[name][dimension] for name in parts}
        if (groups := _by_constant(parts, functions)) is not None:
            return sequence([self._below(groups[value], times, dimension + 1, length) for value in sorted(groups)])
        depth, checkpoint = len(next(iter(parts.values())).values), self.checkpoint()
        inside = self.under_loop(parts, functions, f"dimension {dimension}")
        return self.loop(depth, checkpoint, self._below(inside, times, dimension + 1, length))


def _padded(relation: isl.Map, length: int) -> isl.Map:
    relation = relation.flatten_range().reset_tuple_id(OUT)
    for position in range(relation.dim(OUT), length):
        relation = relation.add_dims(OUT, 1).fix_val(OUT, position, val(0))
    return relation


def _by_constant(parts: Parts, functions: Mapping[str, isl.PwAff]) -> dict[int, dict[str, StatementPart]] | None:
    """The instances that have each value, or None unless every piece of every function is a constant."""
    groups: dict[int, dict[str, StatementPart]] = {}
    for name, part in parts.items():
        pieces = functions[name].get_pieces()
        for where, value in pieces:
            instances = part.instances if len(pieces) == 1 else part.instances.intersect(where)
            if instances.is_empty():
                continue
            if not value.is_cst():
                return None
            group = groups.setdefault(integer(value.get_constant_val()), {})
            if name in group:
                instances = instances.union(group[name].instances).coalesce()
            group[name] = StatementPart(instances, part.values)
    return groups
