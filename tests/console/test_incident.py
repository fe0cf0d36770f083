"""Finance settles an outage in Chromium, on Postgres with two servers and the real clients."""

import json
import subprocess
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

import semel
from sdks.builds import SDKS, make
from semel._transport.endpoint import Endpoint
from tests.console.browser import chromium
from tests.console.helpers import ConsoleProcess, filled_in
from tests.gateway.harness import CLOSE, Service, gateway_on_a_thread, response
from tests.ops.helpers import Api
from tests.support.programs import program
from tests.support.server import SemelServer

pytestmark = pytest.mark.extended

RAN_NOW = {"id": "ran now"}
NO_RESULT = "ResultOmittedError"


class Callers:
    """Each method calls its payouts once, and gives what each call gave."""

    def __init__(self, address, closing):
        self.address, self.bank_is_down = address, True
        client = closing(semel.Client(address, timeout=60))
        protect = client.idempotent("payout", key=lambda key: key, scope="", on_unknown="hold")
        self._payout = protect(self._pay)
        self._service = closing(Service([CLOSE]))
        settings = {"upstream": self._service.url, "operation": "payout"}
        gateway = closing(gateway_on_a_thread(address, **settings))
        self._http = closing(httpx.Client(base_url=f"http://{gateway.address}", trust_env=False))
        make("typescript")

    def _pay(self, key: str) -> dict:
        if self.bank_is_down:
            raise TimeoutError
        return RAN_NOW

    def recover(self):
        self.bank_is_down = False
        self._service.answers = [response(201, json.dumps(RAN_NOW).encode())]

    def python(self, keys):
        def call(key):
            try:
                return self._payout(key)
            except (TimeoutError, semel.SemelError) as error:
                return type(error).__name__

        return {key: call(key) for key in keys}

    def node(self, keys):
        script = Path(__file__).with_name("payouts.cjs")
        library = SDKS / "typescript/build/src/index.js"
        mode = "fail" if self.bank_is_down else "pay"
        command = [program("node"), script, library, self.address, mode, *keys]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    def gateway(self, keys):
        def call(key):
            headers = {"Idempotency-Key": key, "X-User": "ann"}
            answer = self._http.post("/payouts", headers=headers, json={}, timeout=60)
            if answer.status_code != 201:
                return answer.status_code
            return answer.json() if answer.content else NO_RESULT

        return {key: call(key) for key in keys}


def at_the_bank(key):
    """What finance finds: a payout with its id, one with none, or no payout."""
    return ({"id": f"po_{key}"}, NO_RESULT, RAN_NOW)[int(key.rpartition("-")[2]) % 3]


def finding(row):
    found = at_the_bank(row["key"])
    if found == RAN_NOW:
        return {"outcome": "Nothing happened"}
    status = "201" if row["key"].startswith("gateway") else ""
    body = "" if found == NO_RESULT else json.dumps(found)
    return {"outcome": "happened", "status": status, "body": body}


def test_400_of_450_held_keys_are_settled_in_one_pass(database, closing, tmp_path):
    serving, other = (closing(SemelServer(database)) for _ in range(2))
    console = closing(ConsoleProcess(other.address))
    callers = Callers(serving.address, closing)
    counts = {"python": 134, "node": 133, "gateway": 133}
    keys = {name: [f"{name}-{number}" for number in range(counts[name])] for name in counts}
    for name in keys:
        getattr(callers, name)(keys[name])
    api = Api(closing(Endpoint(serving.address).open()))
    for number in range(50):
        api.hold(f"refund-{number}", scope="refund:ann")
    callers.recover()

    page = closing(chromium()).new_page(base_url=console.url)
    page.set_default_timeout(60_000)
    expect.set_options(timeout=60_000)
    page.goto("/held")
    expect(page.get_by_text("450 keys, oldest first")).to_be_visible()
    page.get_by_label("Operation").fill("payout")
    page.get_by_role("button", name="Filter").click()
    expect(page.get_by_text("400 keys, oldest first")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    checked = tmp_path / "checked.csv"
    checked.write_bytes(filled_in(download.value.path().read_bytes(), finding, delimiter=";"))
    page.get_by_role("link", name="Upload a checked file").click()
    page.get_by_label("File").set_input_files(checked)
    page.get_by_label("Reason").fill("Compared with the bank's statement")
    page.get_by_label("Your name").fill("Ana")
    page.get_by_role("button", name="Preview").click()
    expect(page.locator("section.card > header")).to_have_count(5)
    promised = {
        key: card.locator("header span").inner_text()
        for card in page.locator("section.card").all()
        for key in card.get_by_role("link").all_inner_texts()
    }
    page.get_by_role("button", name="Resolve 400 keys").click()
    expect(page.get_by_role("heading", name="Resolved 400 keys")).to_be_visible()
    page.go_back()
    page.get_by_role("button", name="Resolve 400 keys").click()
    expect(page.get_by_role("heading", name="400 keys already resolved")).to_be_visible()
    page.get_by_role("link", name="Back to the queue").click()
    expect(page.get_by_text("No key matches these filters")).to_be_visible()

    assert len(promised) == 400 and api.stats().held.count == 50
    for name in keys:
        for key, got in getattr(callers, name)(keys[name]).items():
            assert got == at_the_bank(key), key
            words = (
                "runs the work" if got == RAN_NOW else "with no" if got == NO_RESULT else "stored"
            )
            assert words in promised[key], key
