"""The README's own commands and code, run against a fresh server, and the docs' links."""

import json
import os
import re
import shlex

import pytest

from tests.support.daemon import run
from tests.support.programs import ROOT, find_program, program

README_ADDRESS = "127.0.0.1:50051"
TOOLS = ["buf", *(["grpcurl"] if find_program("grpcurl") else [])]


def readme_commands():
    blocks = re.findall(r"```sh\n(grpcurl .*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    return [shlex.split(block.replace("\\\n", "")) for block in blocks]


def call(tool, words, address):
    _, *options, target, method = words
    assert target == README_ADDRESS
    if tool == "grpcurl":
        command = [*options, address, method]
    else:
        plaintext, flag, data = options
        assert (plaintext, flag) == ("-plaintext", "-d")
        url = f"http://{address}/{method}"
        command = ["curl", "--protocol", "grpc", "--http2-prior-knowledge", "-d", data, url]
    return json.loads(run(program(tool), *command, env=os.environ | {"NO_PROXY": "127.0.0.1"}))


@pytest.mark.parametrize("tool", TOOLS)
def test_the_readme_claims_completes_and_replays(tool, make_server):
    address = make_server().address
    claim, complete, claim_again = readme_commands()[:3]

    grant = call(tool, claim, address)
    assert grant["outcome"] == "OUTCOME_ACQUIRED"
    done = call(tool, [word.replace("TOKEN", grant["token"]) for word in complete], address)
    replay = call(tool, claim_again, address)
    assert (replay["outcome"], replay["expiresAt"]) == ("OUTCOME_REPLAY", done["expiresAt"])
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
