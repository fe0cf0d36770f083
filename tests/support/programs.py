"""Where the programs that tests run are found."""

import os
import shutil
import subprocess
import sys
from functools import cache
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


@cache
def go_tool(name: str) -> str:
    """Build a program that sdks/go/tools/go.mod pins, and return its path."""
    command = [program("go"), "-C", str(ROOT / "sdks/go/tools"), "tool", "-n", name]
    env = os.environ | {"CGO_ENABLED": "0"}
    return subprocess.run(
        command, env=env, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.strip()
