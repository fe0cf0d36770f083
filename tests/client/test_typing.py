import re
import subprocess
import sys

from tests.support.programs import ROOT

PROGRAM = """
import semel

client, async_client = semel.Client(), semel.AsyncClient()

@client.idempotent("charge", key=lambda order: order, scope="", on_unknown="retry")
def charge(order: str, *, amount: int = 1) -> float:
    return 1.0

@async_client.idempotent("refund", key=lambda order: order, scope="", receipt="db")
async def refund(order: str) -> bytes:
    return b""

async def main() -> None:
    a: float = charge("a", amount=2)
    b: bytes = await refund(order="a")
    c: semel.Claim = client.claim("k", scope="", fingerprint="f")
    d: semel.Record = await async_client.lookup("k")
    charge(1)  # wrong
    charge("a", cost=2)  # wrong
    e: str = charge("a")  # wrong
    f: str = await refund("a")  # wrong
    client.claim("k", scope="", on_unknown="maybe")  # wrong
    client.idempotent("x", key=str, scope="", on_unknown="maybe")  # wrong
    client.idempotent("x", on_unknown="retry")  # wrong
    client.once("x", "k", scope="", payload=1)  # wrong
"""


def test_type_checkers_see_through_the_decorator():
    checked = subprocess.run(
        [
            sys.executable,
            "-m",
            "mypy",
            "--config-file=",
            "--strict",
            "--follow-imports=silent",
            "--cache-dir=.mypy_cache/users",
            "-c",
            PROGRAM,
        ],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    flagged = {int(line) for line in re.findall(r"<string>:(\d+): error", checked.stdout)}
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert flagged == {number for number, line in lines if "# wrong" in line}, checked.stdout
