"""HTML in which whatever is not made here stays text, and which stops before it grows too large.

A view has no script, no id and no link. Its colours are mixed with the page's own, so it reads in any theme.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from html import escape
from importlib.resources import files

# The bytes that a view's parts may take together. The rest of 100 kB is for the style sheet, frames and captions.
ROOM = 88_000

_LONGEST_TEXT = 600


class Html(str):
    """Markup. Any other string is text."""


class View(ABC):
    """Something to look at: text in a terminal, and HTML in a notebook."""

    @abstractmethod
    def __repr__(self) -> str: ...

    @abstractmethod
    def _html(self, room: int) -> Html:
        """The view in about `room` bytes or fewer, without the style sheet."""

    def _repr_html_(self) -> str:
        return page(self._html(ROOM))


def page(*parts: object) -> Html:
    """A whole view. The `ignore` classes keep MathJax from reading a name with dollar signs as a formula."""
    return tag("div", tag("style", Html(style_sheet())), *parts, class_="ps tex2jax_ignore mathjax_ignore")


@cache
def style_sheet() -> str:
    return " ".join((files("polysched.views") / "views.css").read_text(encoding="utf-8").split())


def shortened(text: str, length: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def markup(*parts: object) -> Html:
    """The parts in a row, on one line: a blank line would end the HTML in a notebook that is exported to Markdown."""
    texts = (part if isinstance(part, Html) else escape(shortened(str(part)), quote=False) for part in parts)
    return Html("".join(texts).replace("\n", "&#10;"))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """An element. `class_` is `class`, `font_size` is `font-size`, and an attribute that is None is left out."""
    spelled = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{spelled}>{markup(*children)}</{name}>")


def size(html: str) -> int:
    return len(html.encode(errors="replace"))


def fitting(pieces: Iterable[Html], room: int) -> list[Html]:
    """The first pieces that fit. Those after them are never made."""
    kept = []
    for piece in pieces:
        if (room := room - size(piece)) < 0:
            break
        kept.append(piece)
    return kept


def note(*parts: object) -> Html:
    return tag("div", *parts, class_="note")


def left_out(number: int, noun: str, whole: str = "print() shows all") -> Html:
    return note(f"… and {counted(number, f'more {noun}')}; {whole}.") if number > 0 else Html()


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def heading(*parts: object) -> Html:
    return tag("div", *parts, class_="head")


def folded(title: str, *body: object, is_open: bool = False) -> Html:
    return tag("details", tag("summary", title, class_="head"), *body, open="" if is_open else None)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], count: int, noun: str, room: int) -> Html:
    """As many of the `count` rows as fit."""
    kept = fitting((tag("tr", *(tag("td", cell) for cell in row)) for row in rows), room)
    head = tag("tr", *(tag("th", column) for column in columns))
    return markup(tag("table", tag("thead", head), tag("tbody", *kept)), left_out(count - len(kept), noun))


def beside(views: Mapping[str, View], room: int) -> Html:
    """Views under their titles, side by side where the page is wide enough."""
    share = room // len(views)
    return tag("div", *(tag("div", heading(title), view._html(share)) for title, view in views.items()), class_="row")
