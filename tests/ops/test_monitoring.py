"""The dashboard and the alert rules, on a real Prometheus."""

import json
import math
import re
import ssl
from urllib.parse import urlencode

import httpx
import pytest
import yaml

from tests.ops.helpers import new_key, refusal
from tests.support.daemon import Daemon, run
from tests.support.gateway import GatewayProcess
from tests.support.ports import HOST, free_port
from tests.support.programs import ROOT, program
from tests.support.server import http_get
from tests.support.waiting import eventually

MONITORING = ROOT / "deploy/monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())


class Prometheus(Daemon):
    def __init__(self, *targets):
        super().__init__("prometheus")
        self.address = f"{HOST}:{free_port()}"
        config = {
            "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
            "rule_files": [str(MONITORING / "alerts.yaml")],
            "scrape_configs": [
                {"job_name": "semel", "static_configs": [{"targets": list(targets)}]}
            ],
        }
        (self.directory / "prometheus.yaml").write_text(yaml.safe_dump(config))

    def command(self):
        return [
            program("prometheus"),
            "--config.file=prometheus.yaml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={self.address}",
        ]

    def ready(self):
        try:
            return http_get(self.address, "/-/ready")[0] == 200
        except OSError:
            return False

    def has_data(self, query):
        status, body = http_get(self.address, f"/api/v1/query?{urlencode({'query': query})}")
        assert status == 200, body
        return any(
            math.isfinite(float(it["value"][1])) for it in json.loads(body)["data"]["result"]
        )


@pytest.mark.extended
def test_promtool_shows_each_alert_quiet_and_then_firing():
    run(program("promtool"), "test", "rules", MONITORING / "alerts.test.yaml")
    tests = yaml.safe_load((MONITORING / "alerts.test.yaml").read_text())["tests"]
    shown = {(c["alertname"], "exp_alerts" in c) for test in tests for c in test["alert_rule_test"]}
    assert shown == {(rule["alert"], firing) for rule in RULES for firing in (False, True)}


def test_the_runbook_covers_each_alert():
    runbook = (ROOT / "docs/how-to/runbook.md").read_text()
    assert set(re.findall(r"`(Semel[A-Z]\w+)`", runbook)) == {rule["alert"] for rule in RULES}


@pytest.mark.extended
def test_every_query_has_data_from_a_loaded_server_and_gateway(
    database, redis, make_server, closing, connect, certificates
):
    server = make_server(database, redis.url)
    # Its service is down, so it answers with a problem.
    gateway = GatewayProcess(
        *("--address", server.address, "--upstream", f"{HOST}:{free_port()}"),
        *("--operation", "shop", "--single-tenant", "--on-unknown", "hold"),
        *("--listen-cert", certificates.server.cert, "--listen-key", certificates.server.key),
    )
    closing(gateway)
    trust = ssl.create_default_context(cafile=certificates.ca)
    customer = closing(httpx.Client(verify=trust, timeout=60, trust_env=False))
    prometheus = closing(Prometheus(server.ops_address, gateway.ops_address))
    api = connect(server)
    waiting = {
        target["expr"].replace("$namespace", ".*").replace("$__rate_interval", "1m")
        for panel in DASHBOARD["panels"]
        for target in panel.get("targets", ())
    }
    # promtool makes up its own series. These are the ones that the rules really select.
    selector = r"\b(?:semel|idempotency)_\w+(?:\{[^}]*\})?"
    waiting |= {found for rule in RULES for found in re.findall(selector, rule["expr"])}
    waiting.add(re.search(selector, DASHBOARD["templating"]["list"][1]["query"])[0])
    waiting.add('ALERTS{alertname="SemelWorkRanTwice", alertstate="firing"}')

    def load_and_ask():
        keys = [new_key() for _ in range(200)]
        api.finish_many(keys)
        api.batch(operations=[{"claim": {"key": key, "fingerprint": "f"}} for key in keys])
        api.claim(key=keys[0], fingerprint="another")
        api.hold(new_key())
        api.list(in_doubt=True, with_checkpoints=True)
        api.run_twice(new_key())
        refusal(api.claim, key="")
        customer.post(f"https://{gateway.address}/", headers={"Idempotency-Key": new_key()})
        waiting.difference_update([query for query in waiting if prometheus.has_data(query)])
        return not waiting

    eventually(load_and_ask, 90, what=waiting)
    for process in (server, gateway):
        run(program("promtool"), "check", "metrics", input=process.get("/metrics")[1])
