"""Names that are safe inside isl, and names that are not taken yet."""

import re
from collections.abc import Container
from functools import lru_cache
from itertools import count

# isl's parser reads these as operators or constants, in any letter case.
_KEYWORDS = re.compile(
    "min|max|floor|ceil|floord|ceild|mod|and|or|not|implies|exists|true|false|infty|infinity|nan|rat", re.IGNORECASE
)
_PLAIN = re.compile("[A-Za-z_][A-Za-z0-9_]*")
_PREFIX = "x__"


@lru_cache(maxsize=4096)
def escape(name: str) -> str:
    """Spell any name as an identifier that isl can print and read back. Plain names stay as they are."""
    if _PLAIN.fullmatch(name) and not _KEYWORDS.fullmatch(name) and not name.startswith(_PREFIX):
        return name
    return _PREFIX + re.sub("[^A-Za-z0-9]", lambda match: f"_{ord(match[0]):x}_", name)


def unescape(name: str) -> str:
    """The inverse of `escape`."""
    if not name.startswith(_PREFIX):
        return name
    return re.sub("_([0-9a-f]+)_", lambda match: chr(int(match[1], 16)), name.removeprefix(_PREFIX))


def fresh(name: str, taken: Container[str], separator: str = "#") -> str:
    """`name` if it is free, else `name#2`, `name#3` and so on."""
    if name not in taken:
        return name
    return next(candidate for n in count(2) if (candidate := f"{name}{separator}{n}") not in taken)
