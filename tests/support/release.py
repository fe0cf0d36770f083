"""Earlier releases, taken from git history, to write data and to run beside today's code."""

import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.support import janitor
from tests.support.daemon import run
from tests.support.programs import ROOT, program


@dataclass(frozen=True)
class Release:
    version: str
    commit: str

    def checkout(self) -> Path:
        """A directory with the release's `client` and `server`."""
        return _checkout(self.commit)

    def import_path(self) -> str:
        """The PYTHONPATH under which `semel` and `semel_server` are the release's."""
        return f"{self.checkout()}/client:{self.checkout()}/server"

    def python(self) -> list[str | Path]:
        """A Python in which `semel` and `semel_server` are the release's."""
        return ["env", f"PYTHONPATH={self.import_path()}", sys.executable]

    def launcher(self) -> list[str | Path]:
        """The release's `semel` command, for `SemelServer(launcher=...)`."""
        return [*self.python(), "-m", "semel_server"]


# Each wrote one version of the stored formats.
FIRST = Release("0.1.0", "f4f683a")
SECOND = Release("0.2.0", "222fd1f")


@cache
def _checkout(commit: str) -> Path:
    directory = janitor.scratch_directory("release")
    archive = directory / "release.tar"
    run(program("git"), "archive", "--output", archive, commit, "client", "server", cwd=ROOT)
    run(sys.executable, "-m", "tarfile", "--extract", archive, directory)
    return directory
