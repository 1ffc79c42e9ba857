"""An estimate as a table of its kernels, and as a roofline."""

from dataclasses import dataclass
from math import ceil, floor, log10

from polysched.cost.estimate import Figures, KernelEstimate
from polysched.cost.wording import amount, duration
from polysched.model.device import Device
from polysched.views import svg
from polysched.views.html import Html, View, counted, markup, note, shortened, size, table, tag

_COLUMNS = "kernel", "writes", "launches", "threads", "moves", "time", "share", "bound by"
# The roofline's plot and its margins, and the most kernels that it marks.
_WIDTH, _HEIGHT, _LEFT, _TOP, _BELOW, _MOST_MARKS = 420, 200, 56, 22, 38, 12


@dataclass(frozen=True, repr=False)
class Estimate(Figures, View):
    """What a model expects of a call. Nothing was compiled or timed for it.

    `seconds` is the whole call's, and `floor` the least that any schedule could take. `global_bytes` are those that
    threads ask of global memory, and `temporary_bytes` what the call needs beyond its arguments and results.
    """

    def __repr__(self) -> str:
        rows = [_COLUMNS, *map(_cells, self.kernels)]
        widths = [max(len(row[n]) for row in rows) for n in range(len(_COLUMNS))]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([*self._summary(), *(lines if self.kernels else ())])

    def _summary(self) -> list[str]:
        on = self.on
        where = f"sm_{on.architecture}" if isinstance(on, Device) else f"the host's {counted(on.cores, 'core')}"
        return [
            f"An estimate for {where}: {duration(self.seconds)}, over a floor of {duration(self.floor)}.",
            f"Launches: {self.launches:,}. Global memory: {amount(self.global_bytes)}."
            f" Temporaries: {amount(self.temporary_bytes)}.",
        ]

    def _html(self, room: int) -> Html:
        head = markup(tag("div", " ".join(self._summary())), self._roofline())
        return markup(head, table(_COLUMNS, map(_cells, self.kernels), len(self.kernels), "kernel", room - size(head)))

    def _roofline(self) -> Html:
        """The rate of each kernel against its instructions for each byte, under the most that the device can do."""
        numbered = [(n, kernel) for n, kernel in enumerate(self.kernels) if kernel.instructions and kernel.global_bytes]
        marked = sorted(numbered, key=lambda pair: -pair[1].share)[:_MOST_MARKS]
        if not marked:
            return Html()
        # All in powers of ten.
        peak, bandwidth = log10(self.roof.instructions_per_second), log10(self.roof.bytes_per_second)
        points = [_point(kernel) for _, kernel in marked]
        across = [peak - bandwidth - 1, peak - bandwidth + 1, *(x for x, _ in points)]
        left, right = floor(min(across)), ceil(max(across))
        up = [bandwidth + left, peak, *(y for _, y in points)]
        bottom, top = floor(min(up)), ceil(max(up) + 0.1)

        def at(x: float, y: float) -> svg.Point:
            return _LEFT + _WIDTH * (x - left) / (right - left), _TOP + _HEIGHT * (top - y) / (top - bottom)

        frame = svg.spelled(at(left, top), at(left, bottom), at(right, bottom))
        roof = svg.spelled(at(left, bandwidth + left), at(peak - bandwidth, peak), at(right, peak))
        parts = [
            tag("path", d=f"M{frame}", fill="none", stroke="currentColor", opacity=0.4),
            tag("path", d=f"M{roof}", fill="none", stroke="currentColor", stroke_width=2),
            svg.label("instructions a second", 0, 8),
            svg.label("instructions a byte", _LEFT + _WIDTH / 2, _TOP + _HEIGHT + 28, "middle"),
            *(svg.label(f"1e{x}", at(x, bottom)[0], _TOP + _HEIGHT + 12, "middle") for x in range(left, right + 1)),
            *(svg.label(f"1e{y}", _LEFT - 6, at(left, y)[1], "end") for y in range(bottom, top + 1)),
        ]
        for (number, kernel), point in zip(marked, points, strict=True):
            (x, y), radius = at(*point), round(3 + 7 * kernel.share**0.5, 1)
            title = tag("title", f"{kernel.name}: {kernel.bound}")
            parts.append(tag("circle", title, cx=round(x), cy=round(y), r=radius, fill="#2f81f7", opacity=0.7))
            parts.append(svg.label(number, x + radius + 2, y + radius))
        picture = svg.canvas(_LEFT + _WIDTH + 30, _TOP + _HEIGHT + _BELOW, "A roofline of the kernels", parts)
        return markup(
            picture, note("The roofline. A kernel has its place in the table, from 0, and grows with its share.")
        )


def _point(kernel: KernelEstimate) -> svg.Point:
    """A kernel whose data stays in the cache is set against the bytes that it asks for."""
    moved = kernel.memory_bytes or kernel.global_bytes
    return log10(kernel.instructions / moved), log10(kernel.instructions / kernel.seconds)


def _cells(kernel: KernelEstimate) -> tuple[str, ...]:
    return (
        shortened(kernel.name, 40),
        shortened(", ".join(kernel.writes), 24),
        f"{kernel.launches:,}",
        f"{kernel.threads:,}",
        amount(kernel.global_bytes),
        duration(kernel.seconds),
        f"{kernel.share:.0%}",
        kernel.bound,
    )
