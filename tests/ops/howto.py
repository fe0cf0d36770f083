"""Runs the shell blocks of a how-to as they are written."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support import snippets


def blocks(page):
    return [textwrap.dedent(block) for block in snippets.blocks(page, "sh")]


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
