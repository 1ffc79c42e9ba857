"""The little that is understood of opaque C: its names, its brackets and its subscripts."""

import re
from collections.abc import Mapping, Sequence

from polysched.errors import ArgumentError

_TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?\*/|\s+|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\.?\d(?:[eEpP][+-]|[\w.'])*|\w+|->|::|/\*|.""",
    re.DOTALL,
)
_IDENTIFIER = re.compile("[A-Za-z_][A-Za-z0-9_]*")
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_KEYWORDS = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl const const_cast
    constexpr continue decltype default delete do double dynamic_cast else enum explicit export extern false float for
    friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected
    public register reinterpret_cast return short signed sizeof static static_assert static_cast struct switch template
    this thread_local throw true try typedef typeid typename union unsigned using virtual void volatile while xor
    xor_eq""".split()  # noqa: SIM905
)


def is_identifier(name: object) -> bool:
    return isinstance(name, str) and bool(_IDENTIFIER.fullmatch(name)) and name not in _KEYWORDS


def identifiers(code: str, what: str) -> set[str]:
    """The variables that `code` mentions: not its members, nor the functions that it calls."""
    tokens = [token for token in _tokens(code, what) if not _is_blank(token)]
    neighbours = zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False)
    return {
        token
        for before, token, after in neighbours
        if is_identifier(token) and before not in (".", "->", "::") and after not in ("(", "::")
    }


def with_flat_subscripts(code: str, strides: Mapping[str, Sequence[str]], what: str) -> str:
    """`A[i][j]` and `A[i, j]` as subscripts of a plain pointer, for each array that has the names of its `strides`."""
    # The text so far inside each open bracket, and the array that the bracket is a subscript of, with those before.
    levels: list[tuple[list[str], str | None, list[str]]] = [([], None, [])]
    tokens = _tokens(code, what)
    solid = [token for token in tokens if not _is_blank(token)]
    position = -1
    carried: tuple[str, list[str]] | None = None
    for token in tokens:
        text, array, subscripts = levels[-1]
        position += not _is_blank(token)
        if token in _CLOSING:
            before = solid[max(position - 2, 0) : position]
            starts = token == "[" and before and before[-1] in strides and before[:-1] not in (["."], ["->"], ["::"])
            owner, earlier = carried or (before[-1] if starts else None, [])
            levels.append(([], owner, earlier))
            text.append("" if levels[-1][1] else token)
            carried = None
        elif token == "," and array:
            subscripts.append("".join(text))
            text.clear()
        elif token in _CLOSING.values():
            levels.pop()
            if not array:
                levels[-1][0].append("".join(text) + token)
            elif solid[position + 1 : position + 2] == ["["]:
                carried = array, [*subscripts, "".join(text)]
            else:
                levels[-1][0].append(_flat(array, [*subscripts, "".join(text)], strides[array], what))
        else:
            text.append(token)
    return "".join(levels[0][0])


def _flat(array: str, subscripts: list[str], strides: Sequence[str], what: str) -> str:
    if len(subscripts) == 1:
        return f"[{subscripts[0]}]"
    if len(subscripts) != len(strides):
        raise ArgumentError(f"{what} gives {array} {len(subscripts)} subscripts, but it has {len(strides)} dimensions")
    *outer, last = (text.strip() if re.fullmatch(r"\s*\w+\s*", text) else f"({text})" for text in subscripts)
    return f"[{''.join(f'{at} * {stride} + ' for at, stride in zip(outer, strides, strict=False))}{last}]"


def _tokens(code: str, what: str) -> list[str]:
    """Refuses what would reach past the statement into the code around it."""
    tokens, open_brackets = _TOKEN.findall(code), []
    for token in tokens:
        if token in _CLOSING:
            open_brackets.append(token)
        elif token in ("/*", '"', "'", "\0") or (
            token in _CLOSING.values() and _CLOSING.get("".join(open_brackets[-1:])) != token
        ):
            raise ArgumentError(f"{what} has an unmatched {token!r}")
        elif token in _CLOSING.values():
            open_brackets.pop()
    if open_brackets:
        raise ArgumentError(f"{what} has an unmatched {open_brackets[-1]!r}")
    return tokens


def _is_blank(token: str) -> bool:
    return token.isspace() or token.startswith("//") or (token.startswith("/*") and token != "/*")
