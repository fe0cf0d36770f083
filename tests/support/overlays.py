"""Other versions of libraries, installed into a folder that goes in front of the tests' own."""

import os
import sys

from tests.support import janitor
from tests.support.daemon import run
from tests.support.programs import ROOT


def overlay(*requirements: str) -> dict[str, str]:
    """Installs these and what they need. Returns the variables under which Python finds them."""
    directory = janitor.scratch_directory("overlay")
    pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check"]
    run(*pip, "--no-compile", "--only-binary", ":all:", "--target", directory, *requirements)
    return {"PYTHONPATH": os.pathsep.join([str(directory), str(ROOT)])}
