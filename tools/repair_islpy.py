"""Build a wheel of islpy that frees what it allocates: `python tools/repair_islpy.py FOLDER`.

islpy generates its bindings with `gen_wrap.py`. They put each argument that isl consumes in a wrapper on the heap,
which they then abandon, and they return before they free a string that isl gave them. isl itself is not changed.
"""

import argparse
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

# The repairs were read against this release's generator.
VERSION = "2026.2.2"
# For each file: a text, how often it occurs, and what takes its place.
REPAIRS = {
    "gen_wrap.py": (
        # isl owns the object by now, so the wrapper is emptied, and its `unique_ptr` deletes it.
        ('_arg_{arg.name}.release();"', 2, '_arg_{arg.name}->m_data = nullptr;"'),
        (
            'body.append("free(result);")',
            1,
            'body.insert(-1, "std::unique_ptr<char, void (*)(void *)> given((char *) result, free);")',
        ),
    ),
    "pyproject.toml": ((f'version = "{VERSION}"', 1, f'version = "{VERSION}+repaired"'),),
    # islpy parses its own version, and knows no local ones.
    "islpy/version.py": (('version("islpy")', 1, 'version("islpy").partition("+")[0]'),),
}


def repair(source: Path) -> None:
    for name, repairs in REPAIRS.items():
        text = (source / name).read_text(encoding="utf-8")
        for old, count, new in repairs:
            if text.count(old) != count:
                raise SystemExit(f"{name} is not that of islpy {VERSION}: it should hold {old!r} {count} time(s).")
            text = text.replace(old, new)
        (source / name).write_text(text, encoding="utf-8")


def pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--no-deps", "--quiet"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the wheel goes")
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as work:
        pip("download", f"islpy=={VERSION}", "--no-binary=islpy", "--dest", work)
        with tarfile.open(Path(work, f"islpy-{VERSION}.tar.gz")) as archive:
            archive.extractall(work, filter="data")
        repair(source := Path(work, f"islpy-{VERSION}"))
        pip("wheel", source, "--wheel-dir", folder)


if __name__ == "__main__":
    main()
