"""Highlighted listings of CUDA, and of the pseudo-Python that shows loops."""

import re

from polysched.views.html import Html, fitting, left_out, markup, shortened, tag

# Each group is named for the element that wraps it. In loops a comment follows two spaces, since `j#2` is a name.
LOOPS = re.compile(
    r"(?P<i>(?<=  )# .*)|(?P<b>(?<![\w.])(?:for|in|if|else|with|and|or|not|pass)(?![\w.#\[]))"
    r"|(?P<em>(?<![\w.#])\d[\d.]*(?:e[-+]?\d+)?)|(?P<var>(?<=for )[^ ,]+(?:, [^ ,]+)*(?= in ))"
)
CUDA = re.compile(
    r"(?P<i>//.*)|(?P<var>\b(?:(?:thread|block)Idx|(?:block|grid)Dim)\.[xyz]|\b__\w+|^\s*#\w+)"
    r"|(?P<b>\b(?:asm|auto|bool|break|char|const|constexpr|continue|double|else|extern|float|for|if|int|long|namespace"
    r"|return|short|signed|static|struct|template|typename|unsigned|using|void|volatile|while)\b)"
    r"|(?P<em>\b\d[\w.]*)"
)


def highlighted(line: str, language: re.Pattern[str]) -> Html:
    line, done, pieces = shortened(line), 0, []
    for match in language.finditer(line):
        pieces += [line[done : match.start()], tag(str(match.lastgroup), match[0])]
        done = match.end()
    return markup(*pieces, line[done:])


def listing(text: str, language: re.Pattern[str], room: int, whole: str = "print() shows all") -> Html:
    lines = text.rstrip("\n").split("\n")
    kept = fitting((markup(highlighted(line, language), "\n") for line in lines), room)
    return markup(tag("pre", *kept), left_out(len(lines) - len(kept), "line", whole))
