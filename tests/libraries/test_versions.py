"""The ranges in `semel._supported`: what is outside is refused, and the oldest inside works."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from importlib import import_module

import pydantic.v1
import pytest

import semel
from semel._supported import RANGES, require
from tests.support.daemon import run
from tests.support.overlays import overlay
from tests.support.programs import ROOT, program

pytestmark = pytest.mark.fast


@pytest.fixture(scope="module")
def backend():
    return "sqlite"


def test_the_docs_give_the_ranges_that_are_enforced():
    page = (ROOT / "docs/reference/versions.md").read_text()
    rows = re.findall(r"^\| `(\w+)`[^|]*\| ([\d.]+) \| ([\d.]+) \|", page, re.MULTILINE)
    assert sorted(rows) == sorted(RANGES.values())


@pytest.mark.parametrize(
    ("version", "refused"),
    [("0.99.1", True), ("0.117.1", True), ("0.118.0", False), ("0.200b1", False), ("1.0.0", True)],
)
def test_a_version_is_compared_by_its_numbers(version, refused, monkeypatch):
    monkeypatch.setattr(import_module("fastapi"), "__version__", version)
    if refused:
        with pytest.raises(ImportError, match=rf"fastapi 0\.118 or later.* is fastapi {version}"):
            require("fastapi decorator")
    else:
        assert require("fastapi decorator") is None


class OldCharge(pydantic.v1.BaseModel):
    id: str


@dataclass
class Order:
    charges: list[OldCharge]


@pytest.mark.parametrize("kind", [OldCharge, OldCharge | None, dict[str, OldCharge], Order])
def test_a_result_of_pydantic_1_is_refused_at_start(kind):
    def charge(key) -> kind: ...

    with pytest.raises(TypeError, match="OldCharge, a model of pydantic 1"):
        semel.Client().idempotent("charge", key=str, scope="", on_unknown="hold")(charge)


SQLALCHEMY_RECEIPT = """
import sqlalchemy.orm, semel
session = sqlalchemy.orm.scoped_session(sqlalchemy.orm.sessionmaker())
semel.Client().idempotent("pay", key=str, scope="", receipt=session)(lambda key: None)
"""


@pytest.mark.extended
@pytest.mark.parametrize(
    ("requirement", "code", "needed"),
    [
        ("fastapi==0.117.1", "import semel.fastapi", "fastapi 0.118 or later"),
        ("sqlalchemy==1.4.54", SQLALCHEMY_RECEIPT, "sqlalchemy 2.0 or later"),
    ],
    ids=["decorator", "receipt"],
)
def test_a_real_version_that_is_too_old_is_refused_at_start(requirement, code, needed):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=overlay(requirement), capture_output=True, text=True)
    assert needed in done.stderr.splitlines()[-1]


LAZY_ANNOTATIONS = """
import dataclasses, sys, typing, uuid
import celery, fastapi, fastapi.testclient
import semel, semel.celery, semel.fastapi

if typing.TYPE_CHECKING:
    from shop import Card, Tracer

client = semel.Client(sys.argv[1])

@dataclasses.dataclass
class Order:
    cents: int
    card: Card | None = None

def key_of(key: str, card: Card) -> Card:
    return key

@client.idempotent("charge", key=key_of, scope="", on_unknown="hold")
def charge(key: str, order: Order, card: Card | None, cards: list[Card]) -> str:
    return uuid.uuid4().hex

assert charge("k", Order(1), None, [Order(2)]) == charge("k", Order(1), None, [Order(2)])

def ship(message: Card) -> Card: ...

options = {"key": str, "scope": "", "on_unknown": "hold"}
assert [d.status for d in client.consume("ship", [1, 1], ship, **options)] == ["done", "duplicate"]

@celery.Celery().task
@semel.celery.idempotent(client, "task", on_unknown="hold")
def task(card: Card) -> str:
    return uuid.uuid4().hex

assert task.apply([1], task_id="t").get() == task.apply([1], task_id="t").get()

app = fastapi.FastAPI()

@app.post("/pay")
@semel.fastapi.idempotent(
    semel.AsyncClient(sys.argv[1]), "pay", caller=lambda: "ann", on_unknown="hold"
)
def pay(tracer: Tracer = fastapi.Depends(lambda: None)) -> str:
    return uuid.uuid4().hex

http = fastapi.testclient.TestClient(app, headers={"Idempotency-Key": "k"})
assert http.post("/pay").raise_for_status().text == http.post("/pay").text
print(*sys.version_info[:2])
"""


@pytest.mark.extended
def test_python_3_14_leaves_annotations_for_type_checkers_alone(grpc_addr, tmp_path):
    run(program("python3.14"), "-m", "venv", "--without-pip", tmp_path)
    python = tmp_path / "bin" / "python"
    packages = ["--constraint", ROOT / "constraints.txt", f"{ROOT}[http]", "celery", "fastapi"]
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-compile",
        *packages,
        "httpx",
    )
    assert run(python, "-I", "-c", LAZY_ANNOTATIONS, grpc_addr).split() == ["3", "14"]


@pytest.mark.extended
def test_the_testing_extra_installs_beside_celery_5_5_and_its_redis(tmp_path):
    env = overlay(f"{ROOT}[testing]", "celery[redis]==5.5.3")
    (tmp_path / "test_shop.py").write_text(
        "import redis, semel\n"
        "def test_it(semel_sandbox):\n"
        "    assert redis.__version__.startswith('5.')\n"
        "    assert semel.Client().claim('k', scope='', fingerprint='f').token\n"
    )
    assert "1 passed" in run(sys.executable, "-m", "pytest", env=os.environ | env, cwd=tmp_path)
