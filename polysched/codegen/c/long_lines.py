"""Break a long line of C at its loosest operators, outside as many brackets as possible.

if (row >= 8 && row < 8200 && column >= 8 && column < 8197) {       if (row >= 8 && row < 8200 &&
                                                               ->       column >= 8 && column < 8197) {
"""

import re
from collections.abc import Iterator

WIDTH = 120
# A break that leaves less than this on a line gains too little.
_SHORTEST = 24
# A line may end with any of these, the best first.
_ENDS = (";", " =", ",", " ?", " :", " ||", " |", " &&", " &", " +", " -", " *", " /")
_TOKEN = re.compile(rf"[()\[\]]|({'|'.join(map(re.escape, _ENDS))})(?= )")
# Comments, literals and directives may come from a user's own C, and are left as they are.
_VERBATIM = re.compile(r"""//|/\*|["'#\\\n]""")


def wrapped(line: str) -> Iterator[str]:
    margin = " " * (len(line) - len(line.lstrip()) + 4)
    while len(line) > WIDTH and not _VERBATIM.search(line) and (end := _best_end(line, len(margin) + _SHORTEST)):
        yield line[:end]
        line = margin + line[end:].lstrip()
    yield line


def _best_end(line: str, least: int) -> int | None:
    depth, ranks = 0, {}
    for token in _TOKEN.finditer(line, 0, WIDTH + 1):
        if token[1] is None:
            depth += 1 if token[0] in "([" else -1
        elif token.end() >= least:
            ranks[token.end()] = depth, _ENDS.index(token[1]), -token.end()
    return min(ranks, key=ranks.__getitem__, default=None)
