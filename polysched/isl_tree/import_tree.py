"""A state's statements under a schedule made elsewhere: an isl tree, or a map to points in time.

Only the structure is checked here, that each instance runs exactly once. Dependences are the adopting step's job.
"""

from dataclasses import replace

import islpy as isl

from polysched.analysis.spans import keeping
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.isl_tree.ast_options import AstOptions
from polysched.isl_tree.import_map import MapReader
from polysched.isl_tree.loop_names import LoopMark, with_loop_names
from polysched.isl_tree.mark_names import read_label, read_loop_mark
from polysched.isl_tree.renaming import with_escaped_sizes
from polysched.isl_tree.tree_builder import MAX_DEPTH, Parts, StatementPart, TreeBuilder, functions_of
from polysched.model.affine import from_set, to_sizes
from polysched.model.marks import EmptyBand, Reduce, Stage
from polysched.model.sizes import Assumption
from polysched.model.state import State
from polysched.model.tree import NOTHING, Band, Loop, Mark, Node, is_empty, sequence
from polysched.polyhedra.context import budget, locked
from polysched.polyhedra.names import escape
from polysched.polyhedra.parsing import is_tree, read_maps, read_tree
from polysched.polyhedra.sets import IN, OUT, SET, graph, maps_of, sets_of, union

_Kind = isl.schedule_node_type


@locked
def import_tree(tree: isl.Schedule | isl.ScheduleNode | str, state: State) -> State:
    """The statements of `state` under `tree`.

    Raises `ArgumentError` if the tree is malformed or is about another program, and `IllegalSchedule`, with an
    instance, if it would not run each instance exactly once.
    """
    with budget("reading the tree"):
        reader = _TreeReader(state)
        try:
            root = reader.read(read_tree(tree).get_root(), {}, 0)
            root = reader.finish(root, "The tree's domain does not hold it.")
        except IllegalSchedule:
            if reader.unmatched:  # A misspelt statement explains the lost instance better.
                raise reader.unmatched[0] from None
            raise
        return replace(state.reordered(with_loop_names(root, reader.marks, state)), sizes=reader.sizes)


@locked
def import_map(schedule: isl.UnionMap | str, state: State) -> State:
    """The statements of `state` in the lexicographic order of `{ instance -> [time] }`. Short times end in zeros."""
    with budget("reading the map"):
        root = MapReader(state).read(read_maps(schedule, "the schedule"))
        return state.reordered(with_loop_names(root, [], state))


def import_order(order: isl.Schedule | isl.ScheduleNode | isl.UnionMap | str, state: State) -> State:
    """`import_tree` or `import_map`, whichever `order` is meant for."""
    if isinstance(order, isl.Schedule | isl.ScheduleNode) or (isinstance(order, str) and is_tree(order)):
        return import_tree(order, state)
    if not isinstance(order, str | isl.UnionMap | isl.Map | isl.BasicMap):
        raise ArgumentError(f"an order is an isl.Schedule, an isl.UnionMap or their text, not {type(order).__name__}")
    return import_map(order, state)


class _TreeReader(TreeBuilder):
    """`parts` are the instances that reach a node, and `depth` counts the band members above it."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.marks: list[LoopMark] = []
        self.groups: set[str] = set()
        # What is wrong with the members of filters and bands that speak of no statement. isl ignores them.
        self.unmatched: list[ArgumentError] = []

    def read(self, node: isl.ScheduleNode, parts: Parts, depth: int) -> Node:
        if node.get_tree_depth() + depth > 2 * MAX_DEPTH or depth > MAX_DEPTH:
            raise ArgumentError(f"the tree is nested more than {MAX_DEPTH} deep")
        while (changed := self.pass_through(node, parts, depth)) is not None:
            node, parts = node.child(0), changed
        match _Kind(node.get_type()):
            case _Kind.band:
                return self.band(node, parts, depth)
            case _Kind.mark:
                return self.mark(node, parts, depth)
            case _Kind.sequence | _Kind.set as kind:
                for name, part in parts.items():
                    self.note_cut(name, part.instances, f"It passes no filter of a {kind.name} node.")
                branches = [self.read(node.child(n), parts, depth) for n in range(node.n_children())]
                return sequence(branches, ordered=kind == _Kind.sequence)
        return self.leaves(parts)

    def pass_through(self, node: isl.ScheduleNode, parts: Parts, depth: int) -> Parts | None:
        """What reaches the child of a node that has no counterpart in our tree. None for the other nodes."""
        match _Kind(node.get_type()):
            case _Kind.domain:
                return self.domain(node.domain_get_domain())
            case _Kind.filter:
                if _Kind(node.get_parent_type()) not in (_Kind.sequence, _Kind.set):
                    for name, part in parts.items():
                        self.note_cut(name, part.instances, "A filter node leaves it out.")
                return self.filter(node.filter_get_filter(), parts)
            case _Kind.context:
                self.context(node.context_get_context(), parts, depth, _is_outermost(node))
                return parts
            case _Kind.guard:
                guard = self.sized(_over_loops(node.guard_get_guard(), depth, "guard"), "a guard node")
                for name, part in parts.items():
                    self.forbid(name, _outside(part, guard), "never runs {}", "A guard node leaves it out.")
                return parts
            case _Kind.expansion:
                return self.expansion(node.expansion_get_expansion(), parts)
            case _Kind.extension:
                return self.extension(node.extension_get_extension(), parts, depth)
        return None

    def domain(self, domain: isl.UnionSet) -> Parts:
        """A name that is no statement's is taken for a group, until it reaches a leaf."""
        parts, where = dict[str, StatementPart](), "the tree's domain"
        for points in sets_of(domain):
            name, rank = self.name_of(points.get_space(), where), points.dim(SET)
            if name in parts:
                raise ArgumentError(f"{where} gives {name} both {parts[name].instances.dim(SET)} and {rank} dimensions")
            points = self.respelled(self.sized(points, where), name)
            if not self.is_statement(name, rank):
                self.groups.add(name)
            elif points.plain_is_universe() or points.is_equal(self.state.statements[name].domain):
                points = self.state.statements[name].domain
            parts[name] = StatementPart(points)
        return parts

    def filter(self, kept: isl.UnionSet, parts: Parts) -> Parts:
        passed = {}
        members = sets_of(kept)
        if len(members) == 1 and members[0].is_params():
            sizes = self.sized(members[0], "a filter")
            return {name: replace(x, instances=x.instances.intersect_params(sizes)) for name, x in parts.items()}
        for points in members:
            if (name := self.part_named(points.get_space(), parts, "a filter")) is None:
                continue
            part, points = parts[name], self.respelled(self.sized(points, "a filter"), name)
            if points.plain_is_universe():
                passed[name] = part
            elif not (instances := part.instances.intersect(points)).is_empty():
                passed[name] = replace(part, instances=self.simplest(name, instances, points))
        return passed

    def part_named(self, space: isl.Space, parts: Parts, where: str) -> str | None:
        """The name of the part that lies in `space`. A node may also speak of instances that do not reach it."""
        try:
            name = self.name_of(space, where)
            if name in parts and parts[name].instances.dim(SET) == space.dim(SET):
                return name
            if name not in self.groups:
                self.statement(name, space.dim(SET), where)
        except ArgumentError as error:
            self.unmatched.append(error)
        return None

    def simplest(self, name: str, instances: isl.Set, last_filter: isl.Set) -> isl.Set:
        """`instances` without the traces of outer filters that the last one implies, so that their text is stable."""
        if name in self.state.statements and name not in self.groups:
            direct = self.state.statements[name].domain.intersect(last_filter)
            if direct.is_equal(instances):
                return direct.coalesce()
        return instances.coalesce()

    def band(self, node: isl.ScheduleNode, parts: Parts, depth: int) -> Node:
        count, schedule = node.band_n_member(), node.band_get_partial_schedule()
        options = AstOptions.read(node.band_get_ast_build_options(), count)
        if not options.fits(depth):
            raise ArgumentError(f"{options.isolate} must be isolate[[{depth} outer members] -> [{count} members]]")
        if options.isolate is not None:
            options = replace(options, isolate=self.over_sizes(options.isolate))
        for member in range(count):
            functions = self.functions(schedule.get_union_pw_aff(member), parts)
            parts = self.under_loop(parts, functions, f"member {member} of a band")
        checkpoint = self.checkpoint()
        child = self.read(node.child(0), parts, depth + count)
        permutable = bool(node.band_get_permutable())
        if is_empty(child) or not count:
            return Mark(EmptyBand(), child) if permutable and not is_empty(child) else child
        others = replace(options, types=tuple(None if kind == "unroll" else kind for kind in options.types))
        for member in reversed(range(count)):
            loop = self.loop(depth + member, checkpoint, child)
            assert isinstance(loop, Loop)
            child = replace(
                loop,
                unroll=options.types[member] == "unroll",
                band=None if member else Band(permutable, others.text()),
                coincident=bool(node.band_member_get_coincident(member)),
            )
        return child

    def functions(self, member: isl.UnionPwAff, parts: Parts) -> dict[str, isl.PwAff]:
        """The member's function on each of `parts`."""
        found = {}
        pieces = member.get_pw_aff_list()
        for function in map(pieces.get_at, range(len(pieces))):
            space = function.get_domain_space()
            if space.is_params():
                everywhere = self.sized(function, "a band")
                return {name: everywhere.insert_domain(part.instances.get_space()) for name, part in parts.items()}
            if (name := self.part_named(space, parts, "a band")) is None:
                continue
            if function.involves_nan():
                raise ArgumentError(f"a band gives {name} a value that is not a number")
            function = self.sized(function, "a band")
            found[name] = function.set_tuple_id(IN, parts[name].instances.get_tuple_id())
        return found

    def mark(self, node: isl.ScheduleNode, parts: Parts, depth: int) -> Node:
        name = node.mark_get_id().get_name() or ""
        child = self.read(node.child(0), parts, depth)
        if is_empty(child):
            return NOTHING
        if (names := read_loop_mark(name)) is not None:
            self.marks.append(LoopMark(names, child))
            return child
        if isinstance(label := read_label(name), Stage | Reduce):
            self.state.array(label.array)
        return Mark(label, child)

    def over_sizes(self, points: isl.Set) -> isl.Set:
        """`points`, for any value of the parameters that are no sizes of the program."""
        return keeping(with_escaped_sizes(points), self.sizes.names)

    def context(self, context: isl.Set, parts: Parts, depth: int, outermost: bool) -> None:
        """Require of the sizes what the node assumes. A parameter that it brings in may have any value that fits."""
        context = self.over_sizes(_over_loops(context, depth, "context"))
        holds = context.params()
        if not outermost:
            broken = [_outside(part, context).params() for part in parts.values()]
            holds = union(broken).complement() if broken else isl.Set("{ : }")
        allowed = self.possible(isl.Set("{ : }"))
        if allowed.intersect(holds).is_empty() and not allowed.is_empty():
            raise ArgumentError(f"the tree's context {context} holds for no sizes that the program allows")
        stated = (to_sizes(old.condition) for old in self.sizes.requirements if isinstance(old, Assumption))
        if not allowed.is_subset(holds) and not any(old.is_subset(holds) for old in stated):
            self.assume(Assumption(from_set(holds), "the schedule tree's context"))

    def expansion(self, expansion: isl.UnionMap, parts: Parts) -> Parts:
        """Each instance takes the loop values of the group that expands to it."""
        expanded: dict[str, StatementPart] = {}
        for relation in maps_of(expansion):
            group = parts.get(self.name_of(relation.get_space().domain(), "an expansion node"))
            if group is None or group.instances.dim(SET) != relation.dim(IN):
                continue
            name, relation = self.introduced(relation, "an expansion node")
            relation = relation.set_tuple_id(IN, group.instances.get_tuple_id()).intersect_domain(group.instances)
            contraction = isl.PwMultiAff.from_map(self.single_valued(name, relation.reverse(), "Two groups hold it."))
            values = tuple(value.pullback_pw_multi_aff(contraction) for value in group.values)
            self.add(expanded, name, StatementPart(contraction.domain(), values))
        for name, statement in self.state.statements.items():
            if name in expanded or name in parts:
                self.note_cut(name, statement.domain, "No expansion node brings it in.")
        return expanded

    def extension(self, extension: isl.UnionMap, parts: Parts, depth: int) -> Parts:
        """Each new instance takes the loop values at which it is brought in."""
        extended = dict(parts)
        for relation in maps_of(extension):
            name, relation = self.introduced(relation, "an extension node")
            if relation.dim(IN) != depth:
                raise ArgumentError(
                    f"the extension node for {name} has {relation.dim(IN)} input dimensions, "
                    f"but {depth} band members stand above it"
                )
            relation = relation.flatten_domain().reset_tuple_id(IN)
            exact = name not in self.groups and relation.range().is_subset(self.state.statements[name].domain)
            if parts and not (exact and relation.is_injective()):
                # It is stated for any values of the loops, and counts only at those that they take.
                taken = union(graph(part.instances, part.values).range() for part in parts.values())
                relation = relation.intersect_domain(taken)
            times = self.single_valued(name, relation.reverse(), "An extension node brings it in at two iterations.")
            self.add(extended, name, StatementPart(times.domain(), functions_of(times)))
        return extended

    def introduced(self, relation: isl.Map, where: str) -> tuple[str, isl.Map]:
        """The name of the instances that an expansion or an extension adds, and its relation in our spelling."""
        name = self.name_of(relation.get_space().range(), where)
        if not self.is_statement(name, relation.dim(OUT)):
            self.groups.add(name)
        return name, self.sized(relation, where).set_tuple_name(OUT, escape(name))

    def add(self, parts: dict[str, StatementPart], name: str, part: StatementPart) -> None:
        if part.instances.is_empty():
            return
        if name in parts:
            if parts[name].instances.dim(SET) != part.instances.dim(SET):
                raise ArgumentError(f"the tree gives {name} two numbers of dimensions")
            twice = parts[name].instances.intersect(part.instances)
            self.forbid(name, twice, "runs {} twice", "An extension or expansion node brings it in again.")
            part = parts[name].merged(part)
        parts[name] = part


def _over_loops(points: isl.Set, depth: int, kind: str) -> isl.Set:
    """The set of a context or guard node, as `{ [outer band members] }`."""
    if points.is_params():
        return isl.Set.from_params(points).add_dims(SET, depth)
    if points.dim(SET) != depth:
        raise ArgumentError(f"the {kind} {points} has {points.dim(SET)} dimensions, but {depth} band members above it")
    return points.flatten().reset_tuple_id()


def _outside(part: StatementPart, times: isl.Set) -> isl.Set:
    return graph(part.instances, part.values).subtract_range(times).domain()


def _is_outermost(node: isl.ScheduleNode) -> bool:
    """Whether every instance of the tree reaches `node`, outside any loop."""
    above = (_Kind(node.ancestor(n + 1).get_type()) for n in range(node.get_tree_depth()))
    return all(kind in (_Kind.domain, _Kind.context, _Kind.mark) for kind in above)
