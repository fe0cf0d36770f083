import sys

import pytest

from tests.support.daemon import run
from tests.support.programs import ROOT, program


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository of the working tree as it stands, committed or not."""
    path = tmp_path_factory.mktemp("git") / "semel.git"
    run(program("git"), "init", "--bare", path)
    git = [program("git"), "--git-dir", path, "--work-tree", ROOT]
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "add", "--all")
    run(*git, *author, "commit", "--no-gpg-sign", "--no-verify", "--message", "Snapshot")
    return path


@pytest.fixture(scope="module")
def clone(repository, tmp_path_factory):
    path = tmp_path_factory.mktemp("clone")
    run(program("git"), "clone", repository, path)
    return path


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built by way of the source distribution, so a file missing from either one shows."""
    directory = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", directory, ROOT)
    [path] = directory.glob("*.whl")
    return path
