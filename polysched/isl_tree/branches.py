"""Give a sequence or set node other children. isl has no call that moves a subtree, so the tree is spelled anew."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import islpy as isl

_Kind = isl.schedule_node_type


@dataclass(frozen=True, eq=False)
class Branch:
    """A child of a sequence: its filter, and under it an existing subtree or a new sequence of the same kind."""

    filter: isl.UnionSet
    body: isl.ScheduleNode | tuple[Branch, ...]


def branches_of(node: isl.ScheduleNode) -> list[Branch]:
    filters = (node.child(n) for n in range(node.n_children()))
    return [Branch(child.filter_get_filter(), child.child(0)) for child in filters]


def path_of(node: isl.ScheduleNode) -> tuple[int, ...]:
    """The child taken at each node from the root down."""
    path = []
    while node.has_parent():
        path.append(node.get_child_position())
        node = node.parent()
    return tuple(reversed(path))


def node_at(tree: isl.Schedule, path: Sequence[int]) -> isl.ScheduleNode:
    node = tree.get_root()
    for position in path:
        node = node.child(position)
    return node


def mapped(node: isl.ScheduleNode, change: Callable[[isl.ScheduleNode], isl.ScheduleNode]) -> isl.ScheduleNode:
    """Apply `change` to the subtree from the leaves up. An exception in isl's own walk would corrupt the heap."""
    for position in range(node.n_children()):
        node = mapped(node.child(position), change).parent()
    return change(node)


def with_branches(node: isl.ScheduleNode, branches: Sequence[Branch]) -> isl.ScheduleNode:
    """The node at the same position, in a tree where it has `branches`."""
    # A mark's name may be unprintable and its payload has no text, so each is spelled as a number and put back.
    marks: list[isl.Id] = []

    def children(key: str, found: Sequence[Branch]) -> str:
        bodies = (children(key, b.body) if isinstance(b.body, tuple) else spelled(b.body) for b in found)
        items = (f'{{ filter: "{b.filter}", child: {body} }}' for b, body in zip(found, bodies, strict=True))
        return f"{{ {key}: [ {', '.join(items)} ] }}"

    def spelled(at: isl.ScheduleNode) -> str:
        kind = _Kind(at.get_type())
        if kind == _Kind.leaf:
            return "{ leaf }"
        if kind in (_Kind.sequence, _Kind.set):
            return children(kind.name, branches if at.is_equal(node) else branches_of(at))
        if kind == _Kind.mark:
            marks.append(at.mark_get_id())
        head = f'mark: "{len(marks) - 1}"' if kind == _Kind.mark else _head(at, kind)
        return f"{{ {head}, child: {spelled(at.child(0))} }}"

    def restored(at: isl.ScheduleNode) -> isl.ScheduleNode:
        if _Kind(at.get_type()) != _Kind.mark:
            return at
        return at.delete().insert_mark(marks[int(at.mark_get_id().get_name())])

    tree = isl.Schedule(spelled(node.root()))
    return node_at(mapped(tree.get_root(), restored).get_schedule(), path_of(node))


def _head(node: isl.ScheduleNode, kind: isl.schedule_node_type) -> str:
    if kind == _Kind.expansion:
        return f'contraction: "{node.expansion_get_contraction()}", expansion: "{node.expansion_get_expansion()}"'
    if kind != _Kind.band:
        return f'{kind.name}: "{getattr(node, f"{kind.name}_get_{kind.name}")()}"'
    head = f'schedule: "{node.band_get_partial_schedule()}", permutable: {int(node.band_get_permutable())}'
    if flags := [str(int(node.band_member_get_coincident(n))) for n in range(node.band_n_member())]:
        head += f", coincident: [ {', '.join(flags)} ]"
    return f'{head}, options: "{node.band_get_ast_build_options()}"'
