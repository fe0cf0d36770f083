"""The first release, taken from git history, to write data and to run beside today's code."""

import sys
from functools import cache
from pathlib import Path

from tests.support import janitor
from tests.support.daemon import run
from tests.support.programs import ROOT, program

# Version 1 of every stored format.
COMMIT = "f4f683a"


@cache
def checkout() -> Path:
    """A directory with the release's `client` and `server`."""
    directory = janitor.scratch_directory("release")
    archive = directory / "release.tar"
    run(program("git"), "archive", "--output", archive, COMMIT, "client", "server", cwd=ROOT)
    run(sys.executable, "-m", "tarfile", "--extract", archive, directory)
    return directory


def import_path() -> str:
    """The PYTHONPATH under which `semel` and `semel_server` are the release's."""
    return f"{checkout()}/client:{checkout()}/server"


def python() -> list[str | Path]:
    """A Python in which `semel` and `semel_server` are the release's."""
    return ["env", f"PYTHONPATH={import_path()}", sys.executable]


def launcher() -> list[str | Path]:
    """The release's `semel` command, for `SemelServer(launcher=...)`."""
    return [*python(), "-m", "semel_server"]
