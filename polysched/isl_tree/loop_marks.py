"""The mark that names the loops of a band: `ps.loops(i@1f0c9a block.x, j@77e2d0 vector)`.

isl knows nothing of this mark, so an edit of the band leaves it behind unchanged. Each name therefore carries a digest
of its loop's values, and belongs to the band member with that digest, wherever the member now is, or else to none.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from urllib.parse import quote, unquote

import islpy as isl

from polysched.errors import ArgumentError
from polysched.polyhedra.canonical_text import function_text

PREFIX = "ps."
_LOOPS = PREFIX + "loops("
_ENTRY = re.compile(r"([^ @(),]+)(?:@([0-9a-f+]+))?((?: +[\w.]+)*)")


@dataclass(frozen=True)
class LoopName:
    """One digest for each band member that the loop has; with none, as written by hand, it names by position."""

    name: str
    digests: tuple[str, ...] = ()
    words: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join([spell(self.name) + ("@" + "+".join(self.digests) if self.digests else ""), *self.words])


def spell(name: str) -> str:
    """Any name in ASCII, with no quote, backslash, space, comma or bracket."""
    return quote(name, safe="#", errors="surrogatepass")


def unspell(text: str) -> str:
    try:
        return unquote(text, errors="surrogatepass")
    except UnicodeDecodeError:
        raise ArgumentError(f"a mark holds the damaged name {text!r}") from None


def digest(values: Mapping[str, isl.PwAff]) -> str:
    """A short hash of a band member, from its function on each statement under it."""
    text = ";".join(sorted(function_text(function).body for function in values.values()))
    return hashlib.sha256(text.encode()).hexdigest()[:6]


def loop_mark(names: Iterable[LoopName]) -> str:
    return f"{_LOOPS}{', '.join(map(str, names))})"


def read_loop_mark(mark: str) -> tuple[LoopName, ...] | None:
    """None if `mark` is a mark of another kind."""
    if not mark.startswith(_LOOPS):
        return None
    names = []
    for entry in mark.removeprefix(_LOOPS).removesuffix(")").split(","):
        if not (match := _ENTRY.fullmatch(entry.strip())):
            raise ArgumentError(f"the mark {mark!r} is damaged at {entry.strip()!r}")
        names.append(LoopName(unspell(match[1]), tuple(match[2].split("+") if match[2] else ()), (*match[3].split(),)))
    return tuple(names)
