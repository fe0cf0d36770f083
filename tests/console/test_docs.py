"""The console's pages in the docs, against the command."""

import re
import shlex

import pytest
from typer.testing import CliRunner

from semel_server import cli
from semel_server.console import server
from semel_server.console.settings import ConsoleSettings
from tests.support.programs import ROOT

pytestmark = pytest.mark.fast

HOW_TO = (ROOT / "docs/how-to/console.md").read_text().replace("\\\n", "")


@pytest.mark.parametrize("line", re.findall(r"(?m)^ *semel (.*)", HOW_TO))
def test_each_command_is_accepted(line, monkeypatch):
    async def settings_were_accepted(settings):
        assert not settings.insecure

    monkeypatch.setattr(server, "run", settings_were_accepted)
    assert CliRunner().invoke(cli.app, shlex.split(line), catch_exceptions=False).exit_code == 0


def test_the_reference_has_every_setting():
    reference = (ROOT / "docs/how-to/console.md").read_text()
    assert all(f"`{name}`" in reference for name in ConsoleSettings.model_fields)


def test_the_how_to_quotes_words_that_the_pages_have():
    package = ROOT / "server/semel_server/console"
    files = [*package.glob("templates/*"), package / "story.py", package.parent / "verdict.py"]
    pages = "".join(it.read_text() for it in files)
    quoted = re.findall(r"\*\*(.+?)\*\*", HOW_TO) + re.findall(
        r"(?m)^ +\| (Th[ei].+?) [|…]", HOW_TO
    )
    assert len(quoted) > 10 and [words for words in quoted if words not in pages] == []
