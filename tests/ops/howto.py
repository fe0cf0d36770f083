"""Runs the shell blocks of a how-to as they are written."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.programs import ROOT


def blocks(page):
    text = (ROOT / "docs/how-to" / page).read_text()
    return [textwrap.dedent(block) for block in re.findall(r"```sh\n(.*?)```", text, re.S)]


def shell(block, directory, **variables):
    """The block's standard output. It must succeed."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", block],
        env=os.environ | {"PATH": path} | variables,
        cwd=directory,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
