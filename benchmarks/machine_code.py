"""What the assembler made of a kernel's inner loop, read with NVIDIA's disassembler."""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path

WHEEL = "nvidia-cuda-nvdisasm"
KINDS = {
    "arithmetic": ("FFMA", "FADD", "FMUL", "FMNMX", "DFMA", "DADD", "DMUL", "HMMA"),
    "shared loads": ("LDS", "LDSM"),
    "shared stores": ("STS",),
    "global loads": ("LDG", "LDGSTS"),
    "barriers": ("BAR",),
}
_LINE = re.compile(r"^(\.L_\w+):|/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z0-9]+)(?:.*`\((\.L_\w+)\))?", re.MULTILINE)
_INSTRUCTION = re.compile(r"^(\.L_\w+):|/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([^;]*);", re.MULTILINE)
# No load is issued more trips of its loop ahead.
MOST_TRIPS = 4


def disassembled(cubin: bytes) -> str:
    (program,) = (file.locate() for file in metadata.files(WHEEL) or () if file.stem == "nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernels.cubin")).write_bytes(cubin)
        return subprocess.run([program, "--print-code", path], capture_output=True, text=True, check=True).stdout


def _loops(listing: str) -> Iterator[list[str]]:
    """The instructions from each label to a branch that goes back to it."""
    texts: list[str] = []
    labels = {}
    for label, text in _INSTRUCTION.findall(listing):
        if label:
            labels[label] = len(texts)
            continue
        texts.append(text)
        if (jump := re.search(r"BRA.*`\((\.L_\w+)\)", text)) and jump[1] in labels:
            yield texts[labels[jump[1]] :]


def loop_lengths(listing: str) -> list[int]:
    """The instructions of each loop, but for the branch to itself that ends a kernel."""
    return [len(loop) for loop in _loops(listing) if len(loop) > 1]


def load_to_use(listing: str) -> int | None:
    """The fewest instructions between a load from global memory and what waits for it, in any loop."""
    distances = []
    for loop in _loops(listing):
        loads = (n for n, one in enumerate(loop) if one.startswith(("LDG.", "LDGSTS")))
        distances += [_first_wait(loop[n], loop[n + 1 :] + loop * MOST_TRIPS) for n in loads]
    return min(filter(None, distances), default=None)


def _first_wait(load: str, later: list[str]) -> int | None:
    """An asynchronous copy is waited for by the number of its group, and any other load by a use of its registers."""
    if load.startswith("LDGSTS"):
        groups = 0
        for distance, text in enumerate(later, 1):
            groups += text.startswith("LDGDEPBAR")
            if (wait := re.match(r"DEPBAR\.LE SB0, (\w+)", text)) and groups > int(wait[1], 16):
                return distance
        return None
    opcode, first = re.split(r"[ ,]+R", load)[:2]
    words = 4 if ".128" in opcode else 2 if ".64" in opcode else 1
    use = re.compile(rf",.*\bR({'|'.join(str(int(first.split(',')[0]) + n) for n in range(words))})\b")
    return next((distance for distance, text in enumerate(later, 1) if use.search(text)), None)


def inner_loop(listing: str, opcodes: Mapping[str, Sequence[str]] = KINDS) -> Counter[str]:
    """The instructions, by kind, of the loop with the most arithmetic among the innermost that wait at a barrier."""
    kind_of = {opcode: kind for kind, some in opcodes.items() for opcode in some}
    kinds: list[str] = []
    labels, loops = {}, []
    for label, opcode, target in _LINE.findall(listing):
        if label:
            labels[label] = len(kinds)
            continue
        kinds.append(kind_of.get(opcode, "other"))
        if opcode == "BRA" and target in labels:
            loops.append(range(labels[target], len(kinds)))
    waiting = [loop for loop in loops if "barriers" in kinds[loop.start : loop.stop]] or loops
    innermost = (a for a in waiting if not any(b != a and a.start <= b.start and b.stop <= a.stop for b in waiting))
    return max(
        (Counter(kinds[loop.start : loop.stop]) for loop in innermost),
        key=lambda mix: mix["arithmetic"] + mix["tensor"],
        default=Counter(),
    )
