"""One executable from those of a program's routines. Each call launches its routine's kernels on its own arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from polysched.codegen.executable import Executable, KernelFunction
from polysched.lower.ir import For, If, KernelCall, Node, Run
from polysched.model.arrays import Array
from polysched.model.index import Index
from polysched.model.state import RoutineCall, State
from polysched.model.statements import substituted, with_elements
from polysched.polyhedra.names import fresh


def linked(state: State, parts: Sequence[Executable]) -> Executable:
    """`parts` has one for each routine, or else one for the whole program. They have numbered their faults together."""
    if not state.calls:
        return parts[0]
    linker = _Linker(state)
    for call in state.calls:
        linker.add(call, parts[call.routine])
    arrays = {name: array for name, array in linker.arrays.items() if array.role != "temporary" or name in linker.lives}
    return Executable(
        "\n".join(part.source for part in parts),
        tuple(linker.kernels),
        tuple(linker.host),
        state.signature,
        linker.sizes,
        arrays,
        frozenset(linker.written.intersection(arrays)),
        parts[-1].faults,
        state.device,
        linker.lives,
        remarks=tuple(remark for part in parts for remark in part.remarks),
    )


class _Linker:
    """The calls so far. `lives` holds the kernels from each temporary's first use to its last."""

    def __init__(self, state: State) -> None:
        self.state, self.sizes, self.arrays = state, state.sizes, dict(state.arrays)
        self.kernels: list[KernelFunction] = []
        self.host: list[Node] = []
        self.lives: dict[str, range] = {}
        self.written: set[str] = set()

    def add(self, call: RoutineCall, part: Executable) -> None:
        # Two routines may have derived different sizes under one name, so the launches compute those.
        own = {name: part.sizes.expand(value) for name, value in part.sizes.derived[len(self.state.sizes.derived) :]}
        for requirement in part.sizes.requirements[len(self.state.sizes.requirements) :]:
            self.sizes = self.sizes.require(replace(requirement, condition=requirement.condition.substitute(own)))

        first, names = len(self.kernels), dict(call.arrays)
        whole = range(len(part.kernels))
        used = {argument.source for kernel in part.kernels for argument in kernel.arguments if argument.kind in _ARRAYS}
        for name, array in part.arrays.items():
            if array.role == "temporary":  # Steps may have made it, or given it another shape.
                names[name] = names.get(name) or fresh(name, self.arrays)
                self.arrays[names[name]] = _sized(replace(array, name=names[name]), own)
            if name in used and self.arrays[names[name]].role == "temporary":
                life = part.lifetimes.get(name, whole)
                start = self.lives[names[name]].start if names[name] in self.lives else first + life.start
                self.lives[names[name]] = range(start, first + life.stop)
        self.written.update(names[name] for name in part.written)
        self.kernels += [_on_arrays(kernel, names) for kernel in part.kernels]
        self.host += _moved(part.host, first, own, names)


_ARRAYS = ("array", "map")


def _sized(array: Array, sizes: Mapping[str, Index]) -> Array:
    shape, strides = (tuple(value.substitute(sizes) for value in some) for some in (array.shape, array.strides))
    return replace(array, shape=shape, strides=strides)


def _on_arrays(kernel: KernelFunction, names: Mapping[str, str]) -> KernelFunction:
    arguments = (replace(one, source=names[one.source]) if one.kind in _ARRAYS else one for one in kernel.arguments)
    maps = (replace(one, array=names[one.array]) for one in kernel.maps)
    return replace(kernel, arguments=tuple(arguments), maps=tuple(maps))


def _moved(nodes: Sequence[Node], first: int, sizes: Mapping[str, Index], names: Mapping[str, str]) -> tuple[Node, ...]:
    """The host's loops of a routine whose kernels are numbered from `first`, with its own `sizes` spelt out."""

    def moved(node: Node) -> Node:
        if isinstance(node, For):
            low, high = node.first.substitute(sizes), node.last.substitute(sizes)
            return replace(node, first=low, last=high, body=tuple(map(moved, node.body)))
        if isinstance(node, If):
            return If(node.condition.substitute(sizes), tuple(map(moved, node.then)), tuple(map(moved, node.otherwise)))
        if isinstance(node, Run):  # A loop's exit, which reads a flag.
            bodies = (with_elements(body, lambda flag: replace(flag, array=names[flag.array])) for body in node.bodies)
            return Run(tuple(substituted(body, sizes) for body in bodies))
        assert isinstance(node, KernelCall)
        values = ((name, value.substitute(sizes)) for name, value in node.values)
        return replace(node, kernel=first + node.kernel, values=(*values, *sizes.items()))

    return tuple(map(moved, nodes))
