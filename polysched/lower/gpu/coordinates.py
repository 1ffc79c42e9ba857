"""Name the cell that a thread of an overlapped tile is at, so that addresses and conditions are short.

a[1040384 * tile0 + 57344 * trip + 8192 * turn + 112 * tile1 + 4 * thread]    ->    a[8192 * i0 + i1]
"""

from polysched.lower.gpu.items import accesses
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Items, works
from polysched.model.index import Index


def name_coordinates(items: Items, mapping: ThreadMapping) -> None:
    """Add to the mapping's `starts` what the subscripts of global memory are made of, and the count of its rows."""
    hardware = [variable for axis in mapping.axes for variable in axis.variables]
    for work, loops in works(items):
        serial = [loop.variable for loop in loops]
        in_memory = (one.element for one in accesses(work) if one.element and one.array in mapping.state.arrays)
        for element in in_memory:
            for axis, subscript in enumerate(element.static_subscripts):
                _name(mapping, f"i{axis}", subscript, hardware + serial)
                _name(mapping, "row", subscript, serial)


def _name(mapping: ThreadMapping, name: str, subscript: Index, variables: list[str]) -> None:
    start = Index(tuple(term for term in subscript.terms if term[0] in variables))
    if len(start.terms) > 1 and start not in mapping.starts:
        mapping.starts[start] = mapping.variable(f"@{name}")
