"""Write what follows from the steps' declarations and has to be a file: the methods' stub, and the manual's tables."""

import re
import subprocess
import sys
from importlib import import_module
from inspect import Parameter, Signature, formatannotation, getdoc
from pathlib import Path

from polysched.passes.declaration import GROUPS, STEPS, Declaration, declaration
from polysched.passes.method import method_signature

ROOT = Path(__file__).resolve().parents[1]
STUB, MANUAL = ROOT / "polysched" / "passes" / "methods.pyi", ROOT / "docs" / "steps.md"
START, END = "<!-- `make steps` writes these tables. -->\n", "<!-- End of the tables. -->\n"
HEAD = """# `make steps` writes this file from the steps' declarations. Edit those.

from collections.abc import Mapping, Sequence
from typing import Literal, Self

class StepMethods:
"""


class Verbatim(str):
    __repr__ = str.__str__


def steps_of(group: str) -> list[Declaration]:
    return [declaration(name) for name in STEPS if STEPS[name] == group]


def purpose(group: str) -> str:
    return import_module(f"polysched.passes.{group}").__doc__.removesuffix(".")


def summary(declared: Declaration) -> str:
    return " ".join(getdoc(declared.run).partition("\n\n")[0].split())


def legality(declared: Declaration) -> str:
    """The end of the docstring's paragraph that says when the step is legal."""
    for paragraph in getdoc(declared.run).split("\n\n"):
        if found := re.search(r"\b(Legal if|Always legal)\b.*", " ".join(paragraph.split())):
            return found[0]
    raise ValueError(f'the docstring of {declared.name} must say "Legal if" or "Always legal"')


def spelled(annotation: object) -> Verbatim:
    text = annotation if isinstance(annotation, str) else formatannotation(annotation)
    return Verbatim(re.sub(r"\b(collections\.abc|typing)\.", "", text))


def stub() -> str:
    text = HEAD
    for group in GROUPS:
        text += f"    # {purpose(group)}.\n"
        for declared in steps_of(group):
            own, *others = method_signature(declared).parameters.values()
            typed = [parameter.replace(annotation=spelled(parameter.annotation)) for parameter in others]
            text += f"    def {declared.name}{Signature([own, *typed])} -> Self:\n"
            text += f'        """{summary(declared)}"""\n\n'
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", STUB]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout


def call(declared: Declaration) -> str:
    parameters = list(declared.signature.parameters.values())
    if declared.takes_all_loops:
        parameters[:1] = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in ("loop", declared.per_loop)]
    parts = []
    for parameter in parameters:
        star = "*" * (parameter.kind is Parameter.VAR_POSITIONAL)
        keyword = "=" * (parameter.kind is Parameter.KEYWORD_ONLY)
        default = keyword if parameter.default is Parameter.empty else f"={parameter.default!r}".replace("'", '"')
        parts.append(f"{star}{parameter.name}{default}")
    return f"{declared.name}({', '.join(parts)})"


def manual() -> str:
    tables = ""
    for group in GROUPS:
        tables += f"\n**{purpose(group)}**\n\n| Step | What it does | Loops that it makes | When |\n|---|---|---|---|\n"
        for declared in steps_of(group):
            made = "; ".join(f"{role}: `{example}`" for role, example in declared.makes.items())
            tables += f"| `{call(declared)}` | {summary(declared)} | {made} | {legality(declared)} |\n"
    before, _, rest = MANUAL.read_text("utf-8").partition(START)
    return f"{before}{START}{tables}\n{END}{rest.partition(END)[2]}"


if __name__ == "__main__":
    STUB.write_text(stub(), "utf-8")
    MANUAL.write_text(manual(), "utf-8")
