"""The README's own commands and code, run against a fresh server, and the docs' links."""

import json
import os
import re
import shlex

import pytest

from tests.support.daemon import run
from tests.support.programs import ROOT, go_tool

README_ADDRESS = "127.0.0.1:50051"


def readme_commands():
    blocks = re.findall(r"```sh\n(grpcurl .*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    return [shlex.split(block.replace("\\\n", "")) for block in blocks]


def call(words, address):
    name, *options, target, method = words
    assert target == README_ADDRESS
    env = os.environ | {"NO_PROXY": "127.0.0.1"}
    return json.loads(run(go_tool(name), *options, address, method, env=env))


@pytest.mark.extended
@pytest.mark.timeout(1200)  # it compiles grpcurl
def test_the_readme_claims_completes_and_replays(make_server):
    address = make_server().address
    claim, complete, claim_again = readme_commands()

    grant = call(claim, address)
    assert grant["outcome"] == "OUTCOME_ACQUIRED"
    done = call([word.replace("TOKEN", grant["token"]) for word in complete], address)
    replay = call(claim_again, address)
    assert (replay["outcome"], replay["expires_at"]) == ("OUTCOME_REPLAY", done["expires_at"])
    assert replay["result"] == json.loads(complete[complete.index("-d") + 1])["result"]


def test_the_readme_protects_a_function(make_server):
    server = make_server()
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(code.replace(README_ADDRESS, server.address), names)
    names["client"].close()
    server.stop()
    assert [line["decision"] for line in server.events("decision")] == ["MISS", "COMPLETED", "HIT"]


def test_every_page_is_in_the_readme_and_every_link_leads_somewhere():
    pages = sorted((ROOT / "docs").rglob("*.md"))
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in pages if f"({page.relative_to(ROOT)})" not in readme] == []
    broken = [
        (page.name, target)
        for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *pages)
        for target in re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
        if not (page.parent / target).exists()
    ]
    assert broken == []
