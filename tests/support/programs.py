"""Where the programs that tests run are found."""

import os
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# What the running test's tier may run, besides the programs that pip installs. None means any.
allowed: frozenset[str] | None = None


def find_program(name: str) -> str | None:
    """Look beside Python, in what `make tools` installed, on PATH, then where Debian puts it."""
    debian_postgres = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    places = [
        Path(sys.executable).parent,
        ROOT / ".tools" / "conda" / "bin",
        *os.get_exec_path(),
        *debian_postgres,
        "/usr/sbin",
    ]
    return shutil.which(name, path=os.pathsep.join(map(str, places)))


def program(name: str) -> str:
    """Return a program's path. A missing program fails the test rather than skipping it."""
    path = find_program(name)
    if path is None:
        raise FileNotFoundError(f"{name} is not installed: run `make all-tools`")
    if allowed is not None and name not in allowed and not path.startswith(sys.prefix):
        raise AssertionError(f"this test's tier may not run {name}: see docs/development.md")
    return path
