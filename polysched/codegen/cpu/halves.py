"""In a loop that runs in vectors, load and store float16 through halves.h, which only the host has.

    y[i] = ps::to_half(2 * ps::from_half(x[i]));        ->      y[i] = ps::store_half(2 * ps::load_half(x[i]));

Outside vectors the usual conversions are faster. And `store_half` is a call, which under a condition would keep GCC
from vectors, so a loop with branches stays as it is.
"""

import re

from polysched.codegen.cpu.printer import HostPrinter
from polysched.lower.cpu.nodes import Vectors, bodies_in, descendants
from polysched.lower.cpu.vectors import needs_fence
from polysched.lower.ir import For, If
from polysched.model.index import TRUE
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign

_CONVERSION = re.compile(r"\bps::(load|store)_half\(")


class ConvertingPrinter(HostPrinter):
    def _for(self, loop: For, ranges: Ranges) -> list[str]:
        lines = super()._for(loop, ranges)
        if not isinstance(loop, Vectors) or needs_fence(loop) or _has_branches(loop):
            return lines
        loading = [line.replace("ps::from_half(", "ps::load_half(") for line in lines]
        return [line.replace("] = ps::to_half(", "] = ps::store_half(") for line in loading]


def has_host_conversions(source: str) -> bool:
    return bool(_CONVERSION.search(source))


def _has_branches(loop: For) -> bool:
    is_guarded = any(isinstance(one, Assign) and one.target.guard != TRUE for one in bodies_in(loop.body))
    return is_guarded or any(isinstance(node, If) for node in descendants(loop.body))
