"""Show which generated sources differ between two commits. A change that only moves code changes none.

Each commit compiles the corpus of `corpus.py`: the benchmarks, the examples in the docs, and seeded random programs
under `auto` and under random steps, all for both targets. What a commit gave is kept in build/sources, so only the
working tree is compiled again.
"""

import argparse
import difflib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KEPT = ROOT / "build" / "sources"


def git(*words: str) -> bytes:
    return subprocess.run(["git", *words], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def commit_of(name: str) -> str:
    return git("rev-parse", "--short=12", "--verify", "--end-of-options", f"{name}^{{commit}}").decode().strip()


def compile_corpus(checkout: Path, folder: Path, random: Path, pattern: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, ROOT / "tools" / "corpus.py", folder, random, pattern]
    environment = os.environ | {
        "PYTHONPATH": str(checkout),
        "POLYSCHED_CACHE_SCHEDULES": "0",
        "POLYSCHED_PROGRESS_SECONDS": "inf",
    }
    subprocess.run(command, cwd=checkout, env=environment, check=True)


def compile_commit(commit: str, folder: Path, random: Path, pattern: str) -> None:
    with tempfile.TemporaryDirectory() as checkout:
        subprocess.run(["tar", "-x", "-C", checkout], input=git("archive", commit), check=True)
        compile_corpus(Path(checkout), folder, random, pattern)


def read(folder: Path, pattern: str) -> tuple[dict[str, str], dict[str, float]]:
    """The sources by name, and the seconds that each entry took."""
    seconds = json.loads((folder / "seconds.json").read_text("utf-8"))
    seconds = {entry: taken for entry, taken in seconds.items() if re.search(pattern, entry)}
    paths = [path for entry in seconds for path in sorted((folder / entry).iterdir())]
    return {str(path.relative_to(folder)): path.read_text("utf-8") for path in paths}, seconds


def report(old: dict[str, str], new: dict[str, str], show_diff: bool) -> int:
    """Print what differs, and return how many sources do. One that only one side has is listed, but not counted."""
    changed = [name for name in old if name in new and old[name] != new[name]]
    for name in sorted(old.keys() ^ new.keys()):
        print(f"{'removed' if name in old else 'added':8}{name}")
    for name in changed:
        print(f"changed {name}")
        if show_diff:
            sys.stdout.writelines(difflib.unified_diff(old[name].splitlines(True), new[name].splitlines(True), n=1))
    print(f"{len(changed)} of {len(old.keys() & new.keys())} sources changed.")
    return len(changed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="the earlier commit")
    parser.add_argument("other", nargs="?", help="the later commit; by default the working tree")
    parser.add_argument("--only", default="", metavar="REGEX", help="entries to compile, such as 'host/|random/1$'")
    parser.add_argument("--diff", action="store_true", help="print how each source changed")
    options = parser.parse_args()

    base = commit_of(options.base)
    random, before = KEPT / base / "drawn", KEPT / base / "own"
    compile_commit(base, before, random, options.only)
    if options.other:
        after = KEPT / base / commit_of(options.other)
        compile_commit(after.name, after, random, options.only)
    else:
        after = Path(tempfile.mkdtemp(dir=KEPT / base))
        compile_corpus(ROOT, after, random, options.only)
    (old, old_seconds), (new, new_seconds) = read(before, options.only), read(after, options.only)
    if not options.other:
        shutil.rmtree(after)
    if not old:
        parser.error(f"no entry of the corpus matches {options.only!r}")

    changed = report(old, new, options.diff)
    both = old_seconds.keys() & new_seconds.keys()
    was, now = (sum(seconds[entry] for entry in both) for seconds in (old_seconds, new_seconds))
    print(f"Time to source: {was:.1f} s of CPU before, {now:.1f} s after.")
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
