import runpy
import subprocess
import sys

import pytest
from fastapi.testclient import TestClient

from tests.support.programs import ROOT


@pytest.fixture
def example(service, monkeypatch):
    monkeypatch.setenv("SEMEL_ADDRESS", service.address)

    def run(name, *arguments, stdin=""):
        command = [sys.executable, ROOT / "examples" / name, *arguments]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True)
        return (done.stdout + done.stderr).splitlines()

    return run


def test_the_payment_endpoint(example, database, postgres, key, threads, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", database)
    with TestClient(runpy.run_path(str(ROOT / "examples/fastapi_payment.py"))["app"]) as http:

        def post(user="demo", cents=1050):
            headers = {"Authorization": f"Bearer {user}", "Idempotency-Key": key}
            response = http.post("/payments", json={"cents": cents}, headers=headers)
            return response.status_code, response.json()

        assert list(threads.map(post, ["demo"] * 10)) == [(201, {"id": 1, "cents": 1050})] * 10
        assert post(cents=99)[1]["type"] == "urn:semel:problem:mismatch"
        assert post("other") == (201, {"id": 2, "cents": 1050})
        assert post("stranger")[0] == 401
    assert postgres.sql("SELECT count(*) FROM payments", url=database) == [(2,)]


def test_the_consumer(example, key):
    lamp, sofa = f'{{"id": "{key}", "item": "lamp"}}', f'{{"id": "{key}-2", "item": "sofa"}}'
    assert example("consumer.py", stdin="\n".join([lamp, lamp, sofa, "not json"])) == [
        f"shipping a lamp for {key}",
        f"ack (done) {lamp}",
        f"ack (duplicate) {lamp}",
        f"dead_letter (rejected) {sofa}",
        "dead_letter (invalid) not json",
    ]
    assert example("consumer.py", stdin=lamp) == [f"ack (duplicate) {lamp}"]


def test_the_multi_step_operation(example, key):
    assert example("multi_step.py", key, "hotel") == [
        "reserved the flight",
        "the hotel provider is down",
    ]
    *steps, booking = example("multi_step.py", key)
    assert steps == ["reserved the hotel", "reserved the car"]
    assert "flight" in booking
    assert example("multi_step.py", key) == [booking]
