"""docs/tutorial.md, command by command, with the server's default settings."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import Daemon
from tests.support.ports import free_port
from tests.support.programs import ROOT, program

PAGE = (ROOT / "docs/tutorial.md").read_text()
PRINTED_ADDRESS = "127.0.0.1:50051"


def steps():
    """Each command, with the output that the page shows before the next command."""
    for section in PAGE.split("```sh\n")[1:]:
        command, rest = section.split("\n```", 1)
        yield command, "".join(re.findall(r"```text\n(.*?)```", rest, re.S))


def as_pattern(shown):
    """An ellipsis stands for any text in a line, or for any lines if it is alone."""
    return "".join(
        r"(?:.*\n)*" if line == "…" else ".*".join(map(re.escape, line.split("…"))) + r"\n"
        for line in shown.splitlines()
    )


class FirstTerminal(Daemon):
    """Runs the server in a clone that is already installed, since it borrows the tests' venv."""

    def __init__(self, command, shown):
        address = f"127.0.0.1:{free_port()}"
        ports = {"SEMEL_LISTEN": address, "SEMEL_OPS_LISTEN": f"127.0.0.1:{free_port()}"}
        super().__init__("tutorial", ports)
        self.address, self.words = address, command.split()
        self.ready_line = as_pattern(shown.replace(PRINTED_ADDRESS, address))
        for name in ("Makefile", "pyproject.toml", "constraints.txt"):
            shutil.copy2(ROOT / name, self.directory)
        shutil.copytree(ROOT / "examples", self.directory / "examples")
        (self.directory / ".venv").mkdir()
        (self.directory / ".venv/bin").symlink_to(Path(sys.executable).parent)

    def command(self):
        make, *targets = self.words
        return [program(make), "--assume-old=.venv/.server", *targets]

    def ready(self):
        return re.search(self.ready_line, self.log())


@pytest.mark.fast
def test_the_code_on_the_page_is_that_of_the_examples():
    pay, settle = re.findall(r"```python\n(.*?)```", PAGE, re.S)
    assert pay in (ROOT / "examples/pay.py").read_text()
    assert settle in (ROOT / "examples/settle.py").read_text()


@pytest.mark.extended  # It runs make, and waits out the default lease.
def test_each_command_prints_what_the_page_shows():
    serve, (activate, _), *commands, (clean_up, _) = steps()
    with FirstTerminal(*serve) as server:
        clone = server.directory
        env = {name: value for name, value in os.environ.items() if not name.startswith("SEMEL_")}

        def second_terminal(command):
            return subprocess.run(
                ["bash", "-c", f"{activate} && exec {command}"],
                cwd=clone,
                env=env | {"SEMEL_ADDRESS": server.address},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=120,
            )

        outcomes = []
        for command, shown in commands:
            done = second_terminal(command)
            assert re.fullmatch(as_pattern(shown), done.stdout), f"{command}\n{done.stdout}"
            charges = len((clone / "charges.txt").read_text().splitlines())
            outcomes.append((done.returncode, charges))
        pay_retry_mismatch, crash_retry = [(0, 1), (0, 1), (1, 1)], [(-signal.SIGKILL, 2), (1, 2)]
        assert outcomes == [*pay_retry_mismatch, *crash_retry, *[(0, 2)] * 5]

        server.stop()
        assert second_terminal(clean_up).returncode == 0
        left = {path.name for path in clone.iterdir()} - {server.log_file.name, ".venv"}
        assert left == {"Makefile", "pyproject.toml", "constraints.txt", "examples"}
