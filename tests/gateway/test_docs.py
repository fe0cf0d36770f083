"""The commands and the settings file of the how-to and the README."""

import re
import shlex
import sys

import grpc
import pytest

from tests.gateway.daemons import Listener, replaced
from tests.gateway.grpc_harness import bank_files, plain_service, through
from tests.gateway.harness import PATIENCE, Customer, Service, problem, replayed
from tests.middleware.banks import Bank
from tests.middleware.banks import service as bank_service
from tests.support.daemon import run
from tests.support.gateway import GatewayProcess
from tests.support.ports import free_port
from tests.support.programs import ROOT, program

HOW_TO = "docs/how-to/gateway.md"


def command(page, start):
    """The words of the page's first shell command that starts so."""
    text = (ROOT / page).read_text().replace("\\\n", "")
    return shlex.split(re.search(rf"(?m)^ *({start}.*)$", text)[1], comments=True)


def settings_files():
    return re.findall(r"```toml\n(.*?)```", (ROOT / HOW_TO).read_text(), re.DOTALL)


@pytest.mark.extended
@pytest.mark.parametrize("page", ["README.md", HOW_TO])
def test_one_command_then_the_same_curl_twice(page, closing):
    script = ROOT / command(HOW_TO, "python3 examples")[1]
    service = closing(Listener("shop", lambda port: [sys.executable, script, f"127.0.0.1:{port}"]))
    # What make would run, had it installed everything.
    steps = run(program("make"), "--dry-run", *command(page, "make gateway")[1:], cwd=ROOT)
    addresses = {"127.0.0.1:3000": service.address, ":50051": f":{free_port()}"}
    _, flags = replaced(steps, addresses).split("/semel gateway ")
    gateway = closing(GatewayProcess(*shlex.split(flags.splitlines()[0]), *PATIENCE))

    curl = [word.replace("127.0.0.1:8080", gateway.address) for word in command(page, "curl -i")]
    first, again = (run(program("curl"), "--noproxy", "*", *curl[1:]) for _ in range(2))
    assert first.endswith('{"charge": 1}\n') and again.endswith('{"charge": 1}\n')
    assert ["idempotent-replayed: true" in answer for answer in (first, again)] == [False, True]


def test_the_routes(closing, grpc_addr):
    config, _ = settings_files()
    service = closing(Service())
    config = replaced(config, {"http://127.0.0.1:3000": service.url})
    shop = Customer(closing(GatewayProcess("--address", grpc_addr, *PATIENCE, config=config)))
    ann = {"headers": {"X-User-Id": "ann"}}

    assert problem(shop.post("/charges/7/refunds", key=None, **ann)) == (400, "key-missing")
    refunds = [shop.post("/charges/7/refunds", json={"sent_at": at}, **ann) for at in (1, 2)]
    uploads = [shop.post("/files/a/b", **ann) for _ in range(2)]
    events = [
        shop.post("/webhooks/stripe", key=None, json={"id": "evt_1", "pending_webhooks": left})
        for left in (2, 1)
    ]
    assert [replayed(answer) for answer in refunds + events] == [False, True] * 2
    assert [answer.text for answer in uploads] == ["run 2", "run 3"]


@pytest.mark.extended
def test_a_grpc_service(closing, grpc_addr):
    bank = Bank("order-42", None, [])
    port = closing(plain_service(bank_service(bank.handle), bank_files()))
    flags = [it.replace("9090", str(port)) for it in command(HOW_TO, "semel gateway")[2:]]
    config = replaced(settings_files()[1], {"shop.v1.Payments": "bank"})
    gateway = closing(GatewayProcess(*flags, "--address", grpc_addr, *PATIENCE, config=config))
    through(bank, gateway, closing)
    ann = {"extra": [("x-user-id", "ann")]}

    assert bank.call(key=None, **ann) == (grpc.StatusCode.INVALID_ARGUMENT, "key-missing")
    assert [bank.call(**ann) for _ in range(2)] == ["run 1", "run 1"]
    assert [bank.call(method="Refund", **ann) for _ in range(2)] == ["run 2", "run 3"]
    gateway.stop()
    assert '"decision":"replayed","status":"OK","route":"charge"' in gateway.log()
    assert "order-42" not in gateway.log()
