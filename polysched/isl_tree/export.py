"""Our schedule tree as isl's, and as its one canonical text."""

from dataclasses import replace

import islpy as isl

from polysched.analysis.dependences import is_parallel, is_permutable
from polysched.model.affine import from_set, to_sizes
from polysched.model.index import Index
from polysched.model.marks import EmptyBand
from polysched.model.sizes import Assumption
from polysched.model.state import State
from polysched.model.tree import Band, Leaf, Loop, Mark, Node, Sequence, chain, children, leaves
from polysched.polyhedra.canonical_text import Text, function_text, joined, parameter_list, printed, set_text, settled
from polysched.polyhedra.context import locked
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.isl_tree.ast_options import AstOptions
    from polysched.isl_tree.mark_names import LoopName, digest, loop_mark, mark_name
    from polysched.isl_tree.renaming import named_function, named_set


@locked
def export_tree(state: State) -> isl.Schedule:
    """The tree that `tree_text` spells."""
    return isl.Schedule(tree_text(state))


@locked
def tree_text(state: State) -> str:
    """The tree in isl's block YAML. It is the same in every process, and the same again after `import_tree`.

    A perfect chain of loops is one band, under a mark that names them. What has no instances is left out.
    """
    return _YamlWriter(state).text()


class _YamlWriter:
    """Each method returns the lines of a subtree, not indented. `outer` counts the band members above it."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.domains = {name: _unshared(statement.domain) for name, statement in state.statements.items()}
        instances = {leaf: self.own_instances(leaf) for leaf in leaves(state.tree)}
        self.filters = {leaf: self.filter(leaf, own) for leaf, own in instances.items() if not own.is_empty()}
        self.counts = {name: len(found) for name, found in self.leaves(state.tree).items()}

    def text(self) -> str:
        lines = self.subtree(self.state.tree, 0)
        for requirement in reversed(self.state.sizes.requirements):
            if isinstance(requirement, Assumption):
                lines = _node([f'context: "{_context(requirement.condition)}"'], lines)
        statements = (self.state.statements[name] for name in sorted(self.counts))
        domain = joined(set_text(named_set(self.domains[statement.name], statement)) for statement in statements)
        return "\n".join(_node([f'domain: "{domain}"'], lines)) + "\n"

    def leaves(self, node: Node) -> dict[str, list[Leaf]]:
        """The leaves under `node` that have instances, by statement, in order of name."""
        found: dict[str, list[Leaf]] = {}
        for leaf in leaves(node):
            if leaf in self.filters:
                found.setdefault(leaf.statement, []).append(leaf)
        return dict(sorted(found.items()))

    def own_instances(self, leaf: Leaf) -> isl.Set:
        whole = leaf.instances is self.state.statements[leaf.statement].domain
        return self.domains[leaf.statement] if whole else _unshared(leaf.instances)

    def filter(self, leaf: Leaf, own: isl.Set) -> Text:
        """What tells the leaf's `own` instances from the rest of its statement's."""
        statement, domain = self.state.statements[leaf.statement], self.domains[leaf.statement]
        if own is domain or domain.is_subset(own):
            return self.whole(leaf.statement)

        def beyond_domain(instances: isl.Set) -> Text:
            inside = instances.intersect(domain).coalesce()
            return printed(named_set(inside.gist(domain), statement))

        return settled(beyond_domain(own), lambda text: beyond_domain(isl.Set(str(text))))

    def whole(self, name: str) -> Text:
        statement = self.state.statements[name]
        return printed(named_set(isl.Set.universe(statement.domain.get_space()), statement))

    def instances(self, node: Node) -> Text:
        parts = []
        for name, found in self.leaves(node).items():
            parts += [self.whole(name)] if len(found) == self.counts[name] else [self.filters[leaf] for leaf in found]
        return joined(parts)

    def subtree(self, node: Node, outer: int) -> list[str]:
        if isinstance(node, Leaf) or not any(leaf in self.filters for leaf in leaves(node)):
            return []
        if isinstance(node, Loop):
            return self.band(node, outer)
        if isinstance(node, Mark):
            below = self.subtree(node.child, outer)
            if isinstance(node.label, EmptyBand):
                points = joined(map(self.whole, self.leaves(node)))
                return _node([f'schedule: "([] : {points})"', "permutable: 1"], below)
            # isl prints a mark over a leaf with no child, but does not read one.
            return _node([f'mark: "{mark_name(node.label)}"'], below or ["leaf"])
        if len(branches := self.branches(node)) == 1:
            return self.subtree(branches[0], outer)
        lines = ["sequence:" if node.ordered else "set:"]
        for branch in branches:
            first, *rest = _node([f'filter: "{self.instances(branch)}"'], self.subtree(branch, outer))
            lines += [f"- {first}", *(f"  {line}" for line in rest)]
        return lines

    def branches(self, node: Sequence) -> list[Node]:
        """The children that have instances, with those of a sequence of the same kind in its place."""
        found = []
        for child in filter(self.leaves, node.children):
            while isinstance(child, Sequence) and len(only := list(filter(self.leaves, children(child)))) == 1:
                child = only[0]
            found += self.branches(child) if isinstance(child, Sequence) and child.ordered == node.ordered else [child]
        return found

    def band(self, first: Loop, outer: int) -> list[str]:
        loops = [first]
        for loop in chain(first.child):
            if loop.band is not None:
                break
            loops.append(loop)
        stated = first.band or Band()
        statements = [self.state.statements[name] for name in self.leaves(first)]
        names, members, coincident, unrolled = [], [], [], []
        for loop in loops:
            dims = [{s.name: named_function(dim[s.name], s) for s in statements} for dim in loop.dims]
            words = (*filter(None, [loop.binding]), *["vector"] * loop.vector)
            names.append(LoopName(loop.name, tuple(map(digest, dims)), words))
            members += [joined(map(function_text, dim.values())) for dim in dims]
            coincident += [is_parallel(self.state, loop) if loop.coincident is None else loop.coincident] * len(dims)
            unrolled += [loop.unroll] * len(dims)
        head = [f'schedule: "{parameter_list(members)}[{", ".join(f"{{ {member.body} }}" for member in members)}]"']
        if is_permutable(self.state, loops) if stated.permutable is None else stated.permutable:
            head.append("permutable: 1")
        if any(coincident):
            head.append(f"coincident: [ {', '.join(str(int(flag)) for flag in coincident)} ]")
        if options := _options(stated.options, unrolled, outer):
            head.append(f'options: "{options}"')
        return _node([f'mark: "{loop_mark(names)}"'], _node(head, self.subtree(loops[-1].child, outer + len(members))))


def _unshared(points: isl.Set) -> isl.Set:
    """A copy to work on. isl simplifies its operands in place, which would show in the code generated from them."""
    return isl.Set(str(points))


def _node(head: list[str], child: list[str]) -> list[str]:
    return [*head, "child:", *(f"  {line}" for line in child)] if child else head


def _options(stated: str | None, unrolled: list[bool], outer: int) -> str | None:
    if stated is None and not any(unrolled):
        return None
    options = AstOptions.read(isl.UnionSet(stated or "{ }"), len(unrolled))
    if not options.fits(outer):
        # Steps have changed the loops that the isolated part was stated in.
        options = replace(options, isolate=None, isolated_types=())
    types = ("unroll" if flag else kind for flag, kind in zip(unrolled, options.types, strict=True))
    return replace(options, types=tuple(types)).text()


def _context(condition: Index) -> Text:
    def spelled(condition: Index) -> Text:
        return printed(isl.Set.from_params(to_sizes(condition)))

    return settled(spelled(condition), lambda text: spelled(from_set(isl.Set(str(text)).params())))
