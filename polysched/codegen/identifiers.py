"""C identifiers for the names that users chose."""

import re
from collections.abc import Hashable

from polysched.model.statements import TensorMap
from polysched.polyhedra.names import fresh

_RESERVED = frozenset({
    "alignas", "alignof", "and", "and_eq", "asm", "auto", "bitand", "bitor", "bool", "break", "case", "catch",
    "char", "char8_t", "char16_t", "char32_t", "class", "co_await", "co_return", "co_yield", "compl", "concept",
    "const", "const_cast", "consteval", "constexpr", "constinit", "continue", "decltype", "default", "delete", "do",
    "double", "dynamic_cast", "else", "enum", "explicit", "export", "extern", "false", "float", "for", "friend",
    "goto", "if", "inline", "int", "long", "mutable", "namespace", "new", "noexcept", "not", "not_eq", "nullptr",
    "operator", "or", "or_eq", "private", "protected", "public", "register", "reinterpret_cast", "requires",
    "restrict", "return", "short", "signed", "sizeof", "static", "static_assert", "static_cast", "struct", "switch",
    "template", "this", "thread_local", "throw", "true", "try", "typedef", "typeid", "typename", "typeof", "union",
    "unsigned", "using", "virtual", "void", "volatile", "wchar_t", "while", "xor", "xor_eq", "blockDim", "blockIdx",
    "gridDim", "threadIdx", "warpSize", "ps", "assert", "errno", "i386", "linux", "offsetof", "stderr", "stdin",
    "stdout", "unix", "unroll", "va_arg", "va_copy", "va_end", "va_start", "EOF", "INFINITY", "NAN", "NULL",
})  # fmt: skip
# The compilers' own macros: their names start like this, or are several words in capitals.
_MACRO = re.compile(r"_.*|(cuda|CUDA|CU_|NV_).*|[A-Z]{2,}[A-Z0-9]*_[A-Z0-9_]*[A-Z]|M_[A-Z0-9_]{2,}")


def identifier(name: str) -> str:
    """The name as far as C allows: `i.tile` is `i_tile`, `α` is `u3b1`, and `double` is `double_`."""
    text = re.sub(r"[^\x00-\x7f]", lambda match: f"u{ord(match[0]):x}", name)
    text = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    if not text[:1].isalpha():
        text = f"v{text}"
    return f"{text}_" if text in _RESERVED or _MACRO.fullmatch(text) else text


class Names:
    """One identifier for each thing that a kernel names, and none for two."""

    def __init__(self) -> None:
        self._given: dict[Hashable, str] = {}
        self._taken: set[str] = set()
        self._temporaries = 0
        self.maps: dict[TensorMap, str] = {}

    def of(self, kind: str, name: str) -> str:
        if (kind, name) not in self._given:
            self._given[kind, name] = self._new(identifier(name))
        return self._given[kind, name]

    def of_map(self, tensor_map: TensorMap) -> str:
        if tensor_map not in self.maps:
            self.maps[tensor_map] = self._new(identifier(f"{tensor_map.array}.map"))
        return self.maps[tensor_map]

    def has(self, kind: str, name: str) -> bool:
        return (kind, name) in self._given

    def temporary(self) -> str:
        self._temporaries += 1
        return self._new(f"t{self._temporaries}")

    def _new(self, wanted: str) -> str:
        stem = wanted.rstrip("_")
        name = fresh(stem, {*self._taken, stem}, "_") if wanted in self._taken else wanted
        self._taken.add(name)
        return name
