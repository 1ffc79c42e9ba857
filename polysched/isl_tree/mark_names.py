"""The names of isl's marks. Those that start with `ps.` are ours.

    ps.Stage(A, shared)                             a label, with its fields
    ps.loops(i@1f0c9a block.x, j@77e2d0 vector)     the loops of the band below

isl knows nothing of the last, so an edit of the band leaves it behind unchanged. Each name therefore carries a digest
of its loop's values, and belongs to the band member with that digest, wherever the member now is, or else to none.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Literal, get_args, get_origin, get_type_hints
from urllib.parse import quote, unquote

import islpy as isl

from polysched.errors import ArgumentError
from polysched.model.marks import Foreign, Label
from polysched.model.tree import BLOCKS, THREADS, VIRTUAL
from polysched.polyhedra.canonical_text import function_text

_BINDINGS = (*BLOCKS, *THREADS, VIRTUAL)
_PREFIX = "ps."
_LOOPS = _PREFIX + "loops("
_KINDS = {kind.__name__: kind for kind in get_args(Label)}
_OURS = re.compile(re.escape(_PREFIX) + r"(\w+)\((.*)\)")
# What isl can print between double quotes and read back.
_PRINTABLE = re.compile(r"[ !#-\[\]-~]+")
_ENTRY = re.compile(r"([^ @(),]+)(?:@([0-9a-f+]+))?((?: +[\w.]+)*)")


@dataclass(frozen=True)
class LoopName:
    """One digest for each band member that the loop has; with none, as written by hand, it names by position."""

    name: str
    digests: tuple[str, ...] = ()
    words: tuple[str, ...] = ()

    @property
    def binding(self) -> str | None:
        return next((word for word in self.words if word != "vector"), None)

    def check_words(self) -> None:
        if len(self.words) - self.words.count("vector") > 1 or self.binding not in (None, *_BINDINGS):
            expected = f"vector and one of {', '.join(_BINDINGS)}"
            raise ArgumentError(f"a mark says {' '.join(self.words)!r} of the loop {self.name}; it can say {expected}")

    def __str__(self) -> str:
        return " ".join([_quoted(self.name) + ("@" + "+".join(self.digests) if self.digests else ""), *self.words])


def _quoted(name: str) -> str:
    """Any name in ASCII, with no quote, backslash, space, comma or bracket."""
    return quote(name, safe="#", errors="surrogatepass")


def _unquoted(text: str) -> str:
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
        digests = match[2].split("+") if match[2] else ()
        names.append(LoopName(_unquoted(match[1]), tuple(digests), tuple(match[3].split())))
    return tuple(names)


def mark_name(label: Label) -> str:
    if isinstance(label, Foreign) and _PRINTABLE.fullmatch(label.name) and not label.name.startswith(_PREFIX):
        return label.name
    values = (_quoted(str(getattr(label, field.name))) for field in fields(label))
    return f"{_PREFIX}{type(label).__name__}({', '.join(values)})"


def read_label(name: str) -> Label:
    """The inverse of `mark_name`. A label's fields are strings, integers, or one of a `Literal`'s strings."""
    if not (match := _OURS.fullmatch(name)):
        return Foreign(name)
    if match[1] not in _KINDS:
        raise ArgumentError(f"the mark {name!r} is not one that this version of polysched knows")
    kind = _KINDS[match[1]]
    types = list(get_type_hints(kind).values())
    texts = [_unquoted(text.strip()) for text in match[2].split(",")] if match[2] or types else []
    # An older text may lack the fields that have defaults.
    types = types[: max(len(texts), sum(field.default is MISSING for field in fields(kind)))]
    if len(texts) != len(types) or not all(map(_fits, texts, types)):
        expected = ", ".join(" | ".join(get_args(hint)) or field for field, hint in get_type_hints(kind).items())
        raise ArgumentError(f"the mark {name!r} is damaged: expected {_PREFIX}{match[1]}({expected})")
    label: Label = kind(*(int(text) if hint is int else text for text, hint in zip(texts, types, strict=True)))
    return label


def _fits(text: str, hint: object) -> bool:
    if get_origin(hint) is Literal:
        return text in get_args(hint)
    return hint is str or bool(re.fullmatch(r"-?[0-9]{1,18}", text))
