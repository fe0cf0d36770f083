"""Runs scenarios against one client, with a real server behind faulty replicas."""

import hashlib
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Self

import grpc

from sdks.conformance.driver import Driver
from sdks.conformance.replica import Replica, Traffic
from sdks.conformance.scenario import Scenario
from sdks.conformance.shop import Shop
from sdks.conformance.steps import OPERATION, Steps
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from tests.support.certificates import Certificates
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy
from tests.support.server import SemelServer

_NAMESPACES = """
[namespaces.default]
[namespaces.payments]
[namespaces.fleeting]
retention = "1s"
tombstone = "1h"
"""
_TOKEN = "a-token-for-the-conformance-suite"


class Runner:
    """One driver and its server. `patience` is how long a step waits before it fails."""

    def __init__(self, command: Sequence[str | Path], patience: float = 45) -> None:
        self._command = command
        self._patience = patience
        self._driver: Driver | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            server = stack.enter_context(SemelServer(config=_NAMESPACES))
            channel = grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)])
            self._stub = IdempotencyServiceStub(stack.enter_context(channel))
            stack.callback(self._stop_driver)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def run(self, scenario: Scenario) -> None:
        """Raises AssertionError, naming the step, if the client does not do what it should."""
        driver = self._driver = self._driver or Driver(self._command)
        traffic = Traffic()
        with ExitStack() as stack:
            replicas = {}
            for _ in range(scenario.replicas):
                replica = Replica(self._stub, traffic)
                stack.callback(replica.stop)
                replicas[replica] = stack.enter_context(Proxy(replica.address))
            stack.callback(traffic.heal)
            stack.callback(traffic.over.set)

            env = {"SEMEL_ADDRESS": ",".join(proxy.address for proxy in replicas.values())}
            for name, value in scenario.client.get("env", {}).items():
                env[name] = self._secure[value] if value.startswith("<") else value
            settings = {"timeout_ms": 30_000, "record_timeout_ms": 30_000, **scenario.client}
            record = {"namespace": env.get("SEMEL_NAMESPACE", ""), "key": uuid.uuid4().hex}
            name_in_shop = (record["namespace"] or "default", OPERATION, record["key"])
            shop = Shop(lambda: self._postgres, name_in_shop)
            steps = Steps(driver, self._stub, traffic, replicas, record, shop, self._patience)
            try:
                steps.take({"send": {"do": "open", **settings, "env": env}})
                for step in scenario.steps:
                    steps.take(step)
                steps.take({"send": {"do": "close", "call": "last"}})
                steps.take({"expect": {"event": "closed", "call": "last"}})
                assert not driver.unread(), f"no step expected {driver.unread()}"
            except BaseException:
                self._stop_driver()  # Its calls may be anywhere.
                raise

    @cached_property
    def _postgres(self) -> Postgres:
        return self._stack.enter_context(Postgres({"fsync": "off"}))

    @cached_property
    def _secure(self) -> dict[str, str]:
        """What stands for a server that wants a client certificate and a token."""
        certificates = Certificates()
        digest = hashlib.sha256(_TOKEN.encode()).hexdigest()
        caller = f'token_sha256 = "{digest}", namespaces = "*", role = "write"'
        server = SemelServer(
            config=f"callers.suite = {{{caller}}}",
            flags=[
                *("--tls-cert", certificates.server.cert, "--tls-key", certificates.server.key),
                *("--tls-client-ca", certificates.ca),
            ],
        )
        in_notepad = certificates.directory / "ca.txt"
        in_notepad.write_text(certificates.ca.read_text(), encoding="utf-8-sig", newline="\r\n")
        return {
            "<ca as Notepad saves it>": str(in_notepad),
            "<address>": self._stack.enter_context(server).address,
            "<token>": _TOKEN,
            "<ca>": str(certificates.ca),
            "<another ca>": str(Certificates().ca),
            "<cert>": str(certificates.client.cert),
            "<key>": str(certificates.client.key),
        }

    def _stop_driver(self) -> None:
        if self._driver is not None:
            self._driver.stop()
            self._driver = None
