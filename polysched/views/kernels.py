"""A module: each kernel's launch and resources, and the source."""

from collections.abc import Callable, Iterator
from functools import cached_property

from polysched.codegen.executable import Executable
from polysched.errors import ToolError
from polysched.runtime.cuda.nvrtc import Resources
from polysched.views.highlighting import CUDA, listing
from polysched.views.html import Html, View, counted, folded, heading, markup, note, size, table

# NVRTC's time grows with the source, and looking at a module should not take long.
_LONGEST_COMPILED = 20_000

_COLUMNS = ("kernel", "grid", "block", "shared memory", "registers")
_WHOLE = "module.source has all"


class Summary(View):
    """The kernels of a module. Registers come from NVRTC, if it is installed and the source is short."""

    def __init__(self, executable: Executable, target: str, resources: Callable[[], tuple[Resources, ...]]) -> None:
        self._executable, self._target, self._resources = executable, target, resources
        self._on_host = target == "cpu"

    @cached_property
    def _registers(self) -> dict[str, str] | str:
        """By kernel, or else why they are not known."""
        if len(self._executable.source) > _LONGEST_COMPILED:
            return "Registers are not counted for a source this long; module.resources() counts them."
        try:
            found = self._resources()
        except ToolError as error:
            return f"Registers are not counted: {error}"
        return {r.kernel: f"{r.registers}{f', {r.spill_bytes} bytes spilled' if r.spill_bytes else ''}" for r in found}

    def _title(self) -> str:
        executable = self._executable
        if self._on_host:
            return f"{executable.signature.name}: one C++ function for the host, target cpu"
        where = f"sm_{executable.device.architecture}, target {self._target}"
        return f"{executable.signature.name}: {counted(len(executable.kernels), 'kernel')} for {where}"

    def _rows(self) -> Iterator[tuple[str, ...]]:
        for kernel in self._executable.kernels:
            grid, block = (f"({', '.join(map(str, shape))})" for shape in (kernel.grid, kernel.block))
            registers = "?" if isinstance(self._registers, str) else self._registers[kernel.name]
            yield kernel.name, grid, block, counted(kernel.shared_bytes, "byte"), registers

    def __repr__(self) -> str:
        if self._on_host:
            return "\n  ".join([self._title(), *self._executable.remarks])
        lines = [self._title()]
        for name, *facts in self._rows():
            lines += [name, *(f"  {column:13}  {fact}" for column, fact in zip(_COLUMNS[1:], facts, strict=True))]
        return "\n".join([*lines, *([self._registers] if isinstance(self._registers, str) else [])])

    def _html(self, room: int) -> Html:
        parts = [heading(self._title())]
        if remarks := self._executable.remarks:
            parts.append(table(["lowering"], zip(remarks), len(remarks), "remark", room // 4))
        if not self._on_host:
            parts.append(table(_COLUMNS, self._rows(), len(self._executable.kernels), "kernel", room // 4))
            parts += [note(self._registers)] if isinstance(self._registers, str) else []
        helpers, end, kernels = self._executable.source.rpartition("}  // namespace ps\n")
        if helpers:
            title = "helpers" if self._on_host else "device helpers"
            parts.append(folded(title, listing(helpers + end, CUDA, room // 4, _WHOLE)))
        if kernels.strip():
            parts.append(listing(kernels.lstrip("\n"), CUDA, room - size(markup(*parts)), _WHOLE))
        return markup(*parts)
