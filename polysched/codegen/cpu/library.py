"""Give each math function that a program calls the same bits in a vector as outside one. See library.h."""

import re
from importlib.resources import files

from polysched.codegen.c.float_operations import INEXACT_FUNCTIONS

_CALL = re.compile(rf"(?<!\w)::({'|'.join(INEXACT_FUNCTIONS)})(f?)\(")
_BINARY = ("atan2", "hypot", "pow")


def one_form_each(source: str) -> str:
    """The definitions that are to precede `source`. Empty if it calls no such function."""
    lines = []
    for name, suffix in sorted(set(_CALL.findall(source))):
        kind, lanes = ("float", "4, 8, 16") if suffix else ("double", "2, 4, 8")
        lines.append(f"__PS_ONE_VALUE({kind}, {name}{suffix}, {'vv' if name in _BINARY else 'v'}, {lanes})\n")
    return "".join([(files(__package__) / "library.h").read_text(encoding="utf-8"), *lines, "\n"]) if lines else ""
