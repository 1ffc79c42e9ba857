"""The device helpers that a piece of generated code needs, and no others.

The files in `helpers/` are paragraphs, with blank lines between them. A paragraph defines one name, with all of its
overloads, and refers to the others as `ps::name`. One that defines nothing is a remark for the reader.
"""

import re
from functools import cache
from importlib.resources import files

_USE = re.compile(r"\bps::(\w+)")
_DEFINITION = re.compile(r"^(?!//).*?(?:\b(?:struct|using) (\w+)|__forceinline__ .*?(\w+)\()", re.MULTILINE)


def prelude(body: str) -> str:
    """Namespace `ps` with the helpers that `body` uses, each after those that it uses. Empty if there are none."""
    helpers = _helpers()
    needed: dict[str, str] = {}

    def add(text: str, defined: str = "") -> None:
        for name in sorted(set(_USE.findall(text))):
            if name in helpers and name not in needed and name != defined:
                add(helpers[name], name)
                needed[name] = helpers[name]

    add(body)
    return "\n\n".join(["namespace ps {", *needed.values(), "}  // namespace ps\n"]) if needed else ""


@cache
def _helpers() -> dict[str, str]:
    helpers = {}
    for file in (files("polysched.codegen") / "helpers").iterdir():
        if file.name.endswith(".cuh"):
            for paragraph in file.read_text(encoding="utf-8").strip().split("\n\n"):
                if match := _DEFINITION.search(paragraph):
                    name = match[1] or match[2]
                    assert name not in helpers, f"two paragraphs define ps::{name}"
                    helpers[name] = paragraph
    return helpers
