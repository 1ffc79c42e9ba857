"""Users' isl objects, or their text, as objects of our context. Anything else is an `ArgumentError`."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import islpy as isl

from polysched.errors import ArgumentError
from polysched.polyhedra.context import CONTEXT

_T = TypeVar("_T")

_HINT = "In isl's notation, equality is `=`, every parameter is declared as in `[N] -> { ... }`, and all is affine."
_COMMENT = re.compile(r"#.*")
_TREE = re.compile(r"""\s*\{?\s*["']?(domain|extension)["']?\s*:""")
# The lines with which YAML opens and closes a document.
_MARKERS = re.compile(r"(?m)^(%YAML .*|(---|\.\.\.)(?=\s|$))")
_ENTRY = re.compile(r'(\w+)\s*:\s*("[^"]*")?')

# What the string after each key of a tree's text holds.
_KEYS: dict[str, Any] = {
    **dict.fromkeys(("domain", "filter", "options"), isl.UnionSet),
    **dict.fromkeys(("context", "guard"), isl.Set),
    **dict.fromkeys(("expansion", "extension"), isl.UnionMap),
    **dict.fromkeys(("child", "sequence", "set", "leaf", "mark", "permutable", "coincident")),
    "schedule": isl.MultiUnionPwAff,
    "contraction": isl.UnionPwMultiAff,
}


def is_tree(given: object) -> bool:
    """Whether `given` is meant as a schedule tree, and not as a set or a map."""
    if isinstance(given, str):
        return bool(_TREE.match(_COMMENT.sub("", _MARKERS.sub("", given.lstrip("\ufeff")))))
    return isinstance(given, isl.Schedule | isl.ScheduleNode)


def read_tree(given: object, what: str = "the tree") -> isl.Schedule:
    """The whole tree that a schedule, any of its nodes, or its text stands for."""
    if isinstance(given, isl.ScheduleNode):
        given = given.get_schedule()
    if isinstance(given, isl.Schedule):
        # An id with a payload, even None, differs from the id of the same name that isl's parser makes.
        return given.reset_user() if _is_ours(given) else read_tree(str(given), what)
    if not isinstance(given, str):
        raise ArgumentError(f"{what} must be an isl.Schedule or its text, not {type(given).__name__}")
    text = _MARKERS.sub("", _cleaned(given, what))
    try:
        return isl.Schedule(text)
    except isl.Error as error:
        raise ArgumentError(f"{what} cannot be read: {_fault(text, error)}") from None


def read_sets(given: object, what: str) -> isl.UnionSet:
    if isinstance(given, isl.BasicSet | isl.Set | isl.UnionSet) and _is_ours(given):
        return isl.UnionSet("{ }").union(given).reset_user()
    if not isinstance(given, str | isl.BasicSet | isl.Set | isl.UnionSet):
        raise ArgumentError(f"{what} must be an isl set or its text, not {type(given).__name__}")
    return _read(isl.UnionSet, str(given), what, "set")


def read_maps(given: object, what: str) -> isl.UnionMap:
    if isinstance(given, isl.BasicMap | isl.Map | isl.UnionMap) and _is_ours(given):
        return isl.UnionMap("{ }").union(given).reset_user()
    if not isinstance(given, str | isl.BasicMap | isl.Map | isl.UnionMap | isl.MultiAff | isl.PwMultiAff):
        raise ArgumentError(f"{what} must be an isl map or its text, not {type(given).__name__}")
    return _read(isl.UnionMap, str(given), what, "map")


def _is_ours(given: Any) -> bool:
    """Objects of two contexts never match, so those of another come in as text."""
    return bool(given.get_ctx() == CONTEXT)


def _read(kind: Callable[[str], _T], text: str, what: str, noun: str) -> _T:
    text = _cleaned(text, what)
    # isl stops at the first closing brace, and would silently leave out whatever follows.
    if _COMMENT.sub("", text).partition("}")[2].strip():
        raise ArgumentError(f"{what} goes on after its closing brace: {_short(text)}")
    try:
        return kind(text)
    except isl.Error:
        raise ArgumentError(f"{what} is not an isl {noun}: {_short(text)}. {_HINT}") from None


def _cleaned(text: str, what: str) -> str:
    if "\0" in text or re.search("[\ud800-\udfff]", text):
        raise ArgumentError(f"{what} is not text: it holds a NUL or a lone surrogate")
    return text.lstrip("\ufeff").replace("\r\n", "\n")


def _fault(text: str, error: isl.Error) -> str:
    """isl's syntax errors give no position, so look for the first entry that fails on its own."""
    if not is_tree(text):
        return f"a schedule tree starts with `domain:`, and this is {_short(text)}"
    text = re.sub(r"(?m)^\s*?#.*", lambda comment: "\n" * comment[0].count("\n"), text)
    for entry in _ENTRY.finditer(text):
        key, line = entry[1], text.count("\n", 0, entry.start()) + 1
        if key not in _KEYS:
            return f"line {line} has the unknown key {key!r}"
        if _KEYS[key] is None:
            continue
        if entry[2] is None:
            return f"on line {line}, {key} needs a string in double quotes"
        try:
            _KEYS[key](entry[2][1:-1])
        except isl.Error:
            return f"on line {line}, isl cannot read the {key} {_short(entry[2][1:-1])}. {_HINT}"
    message = str(error).partition("failed: ")[2].partition(" in /")[0]
    return f"{message}; check its indentation and the order of its keys"


def _short(text: str) -> str:
    text = " ".join(text.split())
    return repr(text if len(text) <= 200 else text[:200] + " ...")
