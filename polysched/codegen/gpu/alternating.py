"""Choose once, at the top of a kernel, between two arrays that take turns from one launch to the next.

    if (pass % 2 == 0) row = a[i];              const float* a_from = pass % 2 == 0 ? a : a_spare;
    else row = a_spare[i];                ->    row = a_from[i];

The assembler waits for a load at the end of the branch that holds it. Without the branch, a load is in flight until its
first use.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import islpy as isl

from polysched.analysis.spans import keeping
from polysched.lower.addresses import Memory
from polysched.lower.gpu.items import accesses
from polysched.lower.ir import Pointer
from polysched.lower.lowered import Item, Items, LoweredKernel, Work
from polysched.model.affine import from_set
from polysched.model.arrays import Array
from polysched.model.statements import Assign, Body, elements, with_elements
from polysched.polyhedra.names import fresh


def with_pointers(kernel: LoweredKernel, memory: Memory, uniform: Sequence[str]) -> tuple[LoweredKernel, list[Pointer]]:
    """`kernel` with each such pair of works made one, and the pointers that it uses. `uniform` variables decide."""
    if not kernel.host_variables:
        return kernel, []
    merger = _Merger(memory, uniform, kernel.where)
    interior = kernel.interior and (kernel.interior[0], merger.merged(kernel.interior[1]))
    merged = replace(kernel, body=merger.merged(kernel.body), interior=interior)
    # The printer takes arrays of different names to be apart, so a pair may be reached by its two pointers alone.
    used = accesses(*merged.body, *(interior[1] if interior else ()))
    if any(access.array in merger.partners for access in used):
        return kernel, []
    written = {access.array for access in used if access.writes}
    return merged, [replace(one, is_written=one.name in written) for one in merger.pointers.values()]


@dataclass
class _Merger:
    """`launches` are the values of the `uniform` variables for which the kernel runs.

    Where `first_case` holds, the pointer for `(a, b)` is `a`, and elsewhere it is `b`.
    """

    memory: Memory
    uniform: Sequence[str]
    launches: isl.Set
    first_case: isl.Set | None = None
    partners: dict[str, str] = field(default_factory=dict)
    pointers: dict[tuple[str, str], Pointer] = field(default_factory=dict)

    def merged(self, items: Items) -> Items:
        found: list[Item] = []
        for item in items:
            if not isinstance(item, Work):
                found.append(replace(item, body=self.merged(item.body)))
            elif found and isinstance(found[-1], Work) and (both := self._as_one(found[-1], item)):
                found[-1] = both
            else:
                found.append(item)
        return tuple(found)

    def _as_one(self, first: Work, second: Work) -> Work | None:
        """None unless the two differ only in their arrays, and every launch runs one and not the other."""
        if not (renaming := self._renaming(first, second)):
            return None
        case, other_case = (keeping(work.where, self.uniform).intersect(self.launches) for work in (first, second))
        if not case.is_disjoint(other_case):
            return None
        where = first.where.union(second.where).coalesce()
        if self.first_case is None:
            self.first_case = case
        if not case.is_subset(self.first_case):
            first, case, other_case, renaming = second, other_case, case, {b: a for a, b in renaming.items()}
        if not case.is_subset(self.first_case) or not other_case.is_disjoint(self.first_case):
            return None
        if any(self.partners.get(a, b) != b or self.partners.get(b, a) != a for a, b in renaming.items()):
            return None
        written = {body.target.array for body in first.bodies if isinstance(body, Assign)}
        names = {a: self._pointer(a, b, "to" if a in written else "from") for a, b in renaming.items()}
        return replace(first, bodies=_renamed(first.bodies, names), where=where)

    def _renaming(self, first: Work, second: Work) -> dict[str, str]:
        """The arrays that `second` has in place of those of `first`. Empty if more than that differs."""
        if not all(isinstance(body, Assign) for body in first.bodies + second.bodies) or _form(first) != _form(second):
            return {}
        pairs = zip(elements(first.bodies), elements(second.bodies), strict=False)
        renaming = {one.array: other.array for one, other in pairs if one.array != other.array}
        arrays = self.memory.arrays
        if not all(_are_alike(arrays[a], arrays[b]) for a, b in renaming.items()):
            return {}
        return renaming if renaming and _renamed(first.bodies, renaming) == second.bodies else {}

    def _pointer(self, first: str, second: str, use: str) -> str:
        assert self.first_case is not None
        if (first, second) not in self.pointers:
            arrays = self.memory.arrays
            name = fresh(f"{min(first, second, key=len)}.{use}", arrays)
            arrays[name] = replace(arrays[first], name=name)
            self.partners |= {first: second, second: first}
            self.pointers[first, second] = Pointer(name, from_set(self.first_case, known=self.launches), first, second)
        return self.pointers[first, second].name


def _form(work: Work) -> tuple[object, ...]:
    """Its lanes and their conditions, whichever loops they stand for."""
    return [replace(lane, loop=None) for lane in work.lanes], work.guard, work.full, work.whole, work.is_async


def _are_alike(first: Array, second: Array) -> bool:
    """Whether they lie apart in global memory, and an address means the same in both."""
    layouts = {(array.dtype, array.strides, array.misalignment) for array in (first, second)}
    are_apart = all(array.scope == "global" and array.overlap is None for array in (first, second))
    return len(layouts) == 1 and are_apart and not first.is_half_aligned


def _renamed(bodies: Sequence[Body], names: Mapping[str, str]) -> tuple[Body, ...]:
    return tuple(with_elements(body, lambda x: replace(x, array=names.get(x.array, x.array))) for body in bodies)
