"""What the assembler made of a kernel's inner loop, read with NVIDIA's disassembler."""

import re
import subprocess
import tempfile
from collections import Counter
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
_KIND_OF = {opcode: kind for kind, opcodes in KINDS.items() for opcode in opcodes}
_LINE = re.compile(r"^(\.L_\w+):|/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z0-9]+)(?:.*`\((\.L_\w+)\))?", re.MULTILINE)


def disassembled(cubin: bytes) -> str:
    (program,) = (file.locate() for file in metadata.files(WHEEL) or () if file.stem == "nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernels.cubin")).write_bytes(cubin)
        return subprocess.run([program, "--print-code", path], capture_output=True, text=True, check=True).stdout


def inner_loop(listing: str) -> Counter[str]:
    """The instructions, by kind, of the loop with the most arithmetic among the innermost that wait at a barrier."""
    kinds: list[str] = []
    labels, loops = {}, []
    for label, opcode, target in _LINE.findall(listing):
        if label:
            labels[label] = len(kinds)
            continue
        kinds.append(_KIND_OF.get(opcode, "other"))
        if opcode == "BRA" and target in labels:
            loops.append(range(labels[target], len(kinds)))
    waiting = [loop for loop in loops if "barriers" in kinds[loop.start : loop.stop]] or loops
    innermost = (a for a in waiting if not any(b != a and a.start <= b.start and b.stop <= a.stop for b in waiting))
    return max(
        (Counter(kinds[loop.start : loop.stop]) for loop in innermost),
        key=lambda mix: mix["arithmetic"],
        default=Counter(),
    )
