"""Labels as the names of isl's marks, such as `ps.Stage(A, shared)`. Names that start with `ps.` are ours."""

import re
from dataclasses import fields
from typing import Literal, get_args, get_origin, get_type_hints

from polysched.errors import ArgumentError
from polysched.isl_tree.loop_marks import PREFIX, spell, unspell
from polysched.model.marks import Foreign, Label

_KINDS = {kind.__name__: kind for kind in get_args(Label)}
_OURS = re.compile(re.escape(PREFIX) + r"(\w+)\((.*)\)")

# What isl can print between double quotes and read back.
_PRINTABLE = re.compile(r"[ !#-\[\]-~]+")


def mark_name(label: Label) -> str:
    if isinstance(label, Foreign) and _PRINTABLE.fullmatch(label.name) and not label.name.startswith(PREFIX):
        return label.name
    values = (spell(str(getattr(label, field.name))) for field in fields(label))
    return f"{PREFIX}{type(label).__name__}({', '.join(values)})"


def read_label(name: str) -> Label:
    """The inverse of `mark_name`. A label's fields are strings, integers, or one of a `Literal`'s strings."""
    if not (match := _OURS.fullmatch(name)):
        return Foreign(name)
    if match[1] not in _KINDS:
        raise ArgumentError(f"the mark {name!r} is not one that this version of polysched knows")
    kind = _KINDS[match[1]]
    types = list(get_type_hints(kind).values())
    texts = [unspell(text.strip()) for text in match[2].split(",")] if match[2] or types else []
    if len(texts) != len(types) or not all(map(_fits, texts, types)):
        expected = ", ".join(" | ".join(get_args(hint)) or field for field, hint in get_type_hints(kind).items())
        raise ArgumentError(f"the mark {name!r} is damaged: expected {PREFIX}{match[1]}({expected})")
    label: Label = kind(*(int(text) if hint is int else text for text, hint in zip(texts, types, strict=True)))
    return label


def _fits(text: str, hint: object) -> bool:
    if get_origin(hint) is Literal:
        return text in get_args(hint)
    return hint is str or bool(re.fullmatch(r"-?[0-9]{1,18}", text))
