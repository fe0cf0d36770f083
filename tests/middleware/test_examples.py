"""The examples, run as their docstrings say."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import semel
from examples import careful_caller
from semel.journal import KeyJournal
from tests.middleware.apps import serve_asgi
from tests.support.daemon import Daemon
from tests.support.ports import free_port
from tests.support.programs import ROOT


class Gunicorn(Daemon):
    def __init__(self, semel_address):
        super().__init__("gunicorn", {"SEMEL_ADDRESS": semel_address, "PYTHONPATH": str(ROOT)})
        self.env["HOME"] = self.env["XDG_RUNTIME_DIR"] = str(self.directory)
        self.address = f"127.0.0.1:{free_port()}"

    def command(self):
        options = ["--preload", "--workers", "2", "--bind", self.address]
        return [sys.executable, "-m", "gunicorn", *options, "examples.flask_gunicorn:app"]

    def ready(self):
        return self.log().count("Booting worker") >= 2


@pytest.fixture(scope="module")
def gunicorn(grpc_addr):
    with Gunicorn(grpc_addr) as server:
        yield server


@pytest.fixture(autouse=True)
def environment(monkeypatch, grpc_addr, tmp_path):
    monkeypatch.setenv("SEMEL_ADDRESS", grpc_addr)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)


def test_flask_under_gunicorn(gunicorn, key):
    headers = {"Authorization": "Bearer demo", "Idempotency-Key": key}
    with httpx.Client(base_url=f"http://{gunicorn.address}", headers=headers, timeout=30) as http:
        with ThreadPoolExecutor(8) as pool:
            burst = list(pool.map(lambda _: http.post("/charges", json={"amount": 1}), range(24)))
        assert {answer.status_code for answer in burst} <= {201, 409}
        assert len({answer.json()["id"] for answer in burst if answer.is_success}) == 1
        json = {"Content-Type": "application/json"}
        chunked = http.post("/charges", content=iter([b'{"amount"', b": 1.0}"]), headers=json)
        assert chunked.headers["Idempotent-Replayed"] == "true"
        assert http.post("/charges", json={"amount": 2}).status_code == 422


def test_a_202_job_keeps_its_id_and_runs_once(key, monkeypatch, capsys):
    example = importlib.import_module("examples.accepted_job")
    put, queued = example.jobs.put, []

    def put_and_crash_once(job):
        put(job)
        queued.append(job.id)
        if len(queued) == 1:
            raise ConnectionError

    monkeypatch.setattr(example.jobs, "put", put_and_crash_once)
    headers = {"Authorization": "Bearer demo", "Idempotency-Key": key}
    with serve_asgi(example.app) as port:
        url = f"http://127.0.0.1:{port}/payouts"
        answers = [httpx.post(url, json={"amount": 1050}, headers=headers) for _ in range(3)]
    example.jobs.join()
    assert [answer.status_code for answer in answers] == [500, 202, 202]
    assert queued == [answers[1].json()["id"], answers[2].json()["id"]]
    assert capsys.readouterr().out == f"paid 1050 for job {queued[0]}\n"


def test_a_caller_whose_reply_is_lost_looks_it_up(gunicorn, make_proxy, capsys):
    proxy = make_proxy(gunicorn.address)
    proxy.drop_replies()
    journal = KeyJournal("payments.journal")
    careful_caller.pay(f"http://{proxy.address}/charges", "invoice-1", 1050, timeout=1)
    assert capsys.readouterr().out.startswith('201 {"amount":1050')
    assert journal.pending() == []


def test_a_caller_that_crashed_after_sending_does_not_send_again(gunicorn, make_proxy, capsys):
    entry = KeyJournal("payments.journal").begin("invoice-1", {"amount": 1050})
    headers = {"Authorization": "Bearer demo", "Idempotency-Key": entry.key}
    sent = httpx.post(f"http://{gunicorn.address}/charges", json={"amount": 1050}, headers=headers)
    proxy = make_proxy(gunicorn.address)
    with pytest.raises(semel.MismatchError):
        careful_caller.pay(f"http://{proxy.address}/charges", "invoice-1", 9999)
    careful_caller.pay(f"http://{proxy.address}/charges", "invoice-1", 1050)
    assert sent.json()["id"] in capsys.readouterr().out
    assert proxy.connections == 0
