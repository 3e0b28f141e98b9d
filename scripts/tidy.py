"""Runs clang-tidy on the given files, skipping those that have passed before.

A pass is remembered under a digest of what it depended on: the tool, its configuration, the
compiler's flags, and the text of the file and of the project's headers that it includes. The
checkout's path is left out, so all checkouts share what is remembered.
"""

import functools
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TIDY = "clang-tidy-22"
ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
PASSED = Path.home() / ".cache" / "ringmend" / "tidy"
INCLUDE_FOLDERS = (ROOT, BUILD, BUILD / "proto", *sorted(ROOT.glob("*/include")))


@functools.cache
def direct_includes(file: Path) -> list[Path]:
    names = re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', file.read_text(), re.MULTILINE)
    candidates = (folder / name for name in names for folder in (file.parent, *INCLUDE_FOLDERS))
    return [path.resolve() for path in candidates if path.is_file()]


def inputs_of(source: Path) -> list[Path]:
    """`source` and every header of the project that it reaches."""
    found = [source]
    for file in found:
        found.extend(header for header in direct_includes(file) if header not in found)
    return found


def marker_of(source: Path, command: str, version: bytes) -> Path:
    digest = hashlib.sha256(version + command.replace(str(ROOT), "").encode())
    configs = [folder / ".clang-tidy" for folder in source.parents if folder.is_relative_to(ROOT)]
    for file in (Path(__file__), *filter(Path.exists, configs), *inputs_of(source)):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return PASSED / digest.hexdigest()


def sources_for(files: list[Path], compiled: list[Path]) -> list[Path]:
    """The sources among `files` and, for each header that those miss, one that includes it."""
    sources = [file for file in files if file.suffix == ".cc"]
    covered = {file for source in sources for file in inputs_of(source)}
    for header in files:
        if header not in covered:
            users = [source for source in compiled if header in inputs_of(source)]
            sources += sorted(users, key=lambda source: len(inputs_of(source)))[:1]
    return list(dict.fromkeys(sources))


def check(source: Path, marker: Path) -> bool:
    command = [TIDY, "--quiet", "-p", str(BUILD), str(source)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, end="", flush=True)
        return False
    marker.touch()
    return True


def main() -> int:
    database = json.loads((BUILD / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in database}
    compiled = [s for s in commands if s.is_relative_to(ROOT) and not s.is_relative_to(BUILD)]
    sources = sources_for([Path(name).resolve() for name in sys.argv[1:]], compiled)

    for source in [source for source in sources if source not in commands]:
        print(f"Skipping {source.relative_to(ROOT)}, which this build does not compile")
        sources.remove(source)

    version = subprocess.check_output([TIDY, "--version"]).splitlines()[0]
    markers = {source: marker_of(source, commands[source], version) for source in sources}
    stale = {source: marker for source, marker in markers.items() if not marker.exists()}
    print(f"{len(stale)} to check, {len(sources) - len(stale)} passed before", flush=True)

    PASSED.mkdir(parents=True, exist_ok=True)
    jobs = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", len(os.sched_getaffinity(0))))
    with ThreadPoolExecutor(jobs) as pool:
        passed = list(pool.map(check, stale, stale.values()))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
