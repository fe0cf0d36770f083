"""Installs the peers, pinned, apart from Semel's own environment."""

import platform
import shutil
import sys
from pathlib import Path

from tests.support.daemon import run
from tests.support.programs import ROOT

RESTATE_VERSION = "1.8.1"
HOME = ROOT / ".tools" / "bench"
PYTHON = HOME / "python" / "bin" / "python"

_PINS = Path(__file__).with_name("peers.txt")
_PROCESSOR = "arm64" if platform.machine() == "aarch64" else "x64"
# The binary's own package. The wrapper around it depends on an install-time analytics script.
_RESTATE_PACKAGE = f"@restatedev/restate-server-linux-{_PROCESSOR}"
_NPM = HOME / f"restate-{RESTATE_VERSION}"
RESTATE = _NPM / "node_modules" / _RESTATE_PACKAGE / "bin" / "restate-server"

# All that a peer's process gets: no cloud credentials, Conductor key, proxy or collector.
ENVIRONMENT = {
    "PYTHONPATH": f"{ROOT}:{ROOT / 'server'}",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


def install_libraries() -> None:
    installed = HOME / "python" / _PINS.name
    if not installed.exists() or installed.read_text() != _PINS.read_text():
        run(sys.executable, "-m", "venv", "--clear", HOME / "python")
        run(PYTHON, "-m", "pip", "install", "--no-deps", "--requirement", _PINS)
        shutil.copy(_PINS, installed)


def install_restate() -> None:
    if RESTATE.exists():
        return
    if sys.platform != "linux" or shutil.which("npm") is None:
        sys.exit("The Restate rows need Linux and npm. Without them, leave it out of --systems.")
    options = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"]
    run("npm", "install", *options, "--prefix", _NPM, f"{_RESTATE_PACKAGE}@{RESTATE_VERSION}")


def versions() -> dict[str, str]:
    pins = dict(line.split("==") for line in _PINS.read_text().splitlines() if "==" in line)
    return {
        "Powertools": pins["aws_lambda_powertools"],
        "DBOS": pins["dbos"],
        "Restate": RESTATE_VERSION,
        "Restate SDK": pins["restate-sdk"],
    }
