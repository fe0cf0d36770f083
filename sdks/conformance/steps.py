"""What each step of a scenario does. README.md describes them."""

import base64
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf import json_format

from sdks.conformance.driver import Driver, Message
from sdks.conformance.replica import Fault, Replica, Traffic
from sdks.conformance.scenario import Step
from sdks.conformance.shop import Shop
from semel.fingerprint import FingerprintError, canonical_json
from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

OPERATION = "charge"
_PAYLOAD = '{"amount": 100}'
# These hold JSON text, which counts by its value.
_JSON_FIELDS = {"value", "checkpoint", "data", "body"}


@dataclass
class Steps:
    """One scenario under way. `record` has the namespace and the key that its steps share."""

    driver: Driver
    server: IdempotencyServiceStub
    traffic: Traffic
    replicas: Mapping[Replica, Proxy]
    record: dict[str, str]
    shop: Shop
    patience: float
    _token: str = ""
    _frozen: tuple[Replica, int] | None = None

    def take(self, step: Step) -> None:
        [(verb, argument)] = step.items()
        try:
            getattr(self, f"_{verb}")(argument)
        except (AssertionError, grpc.RpcError) as failure:
            raise AssertionError(f"at {json.dumps(step)[:300]}: {str(failure)[:600]}") from None

    def _send(self, message: Message) -> None:
        message = {"call": "a", **message}
        if message["do"] == "once":
            usual = {"operation": OPERATION, "scope": "", "key": self.record["key"]}
            message = {**usual, "payload": _PAYLOAD, "on_unknown": "hold", **message}
        if message.get("receipt"):
            message["receipt"] = self.shop.url
        if size := message.pop("value_of_size", None):
            message["value"] = json.dumps("x" * (size - 2))
        self.driver.send(message)

    def _expect(self, wanted: Message) -> None:
        event = self.driver.receive(wanted.get("call", "a"), self.patience)
        assert _matches(wanted, event), f"got {event}"

    def _run(self, once: Message) -> None:
        value = once.get("value", '"first"')
        self._send({"do": "once", **{name: once[name] for name in once if name != "value"}})
        self._expect({"event": "work"})
        self._send({"do": "return", "value": value})
        self._expect({"event": "returned", "value": value})

    def _run_many(self, count: int) -> None:
        for number in range(count):
            self._run({"key": f"{self.record['key']}-{number}"})

    def _race(self, count: int) -> None:
        calls = [f"racer {number}" for number in range(count)]
        for call in calls:
            self._send({"do": "once", "call": call, "wait_ms": 60_000})
        first = eventually(self.driver.unread, self.patience, what="the work to start")[0]
        self._expect({"event": "work", "call": first["call"]})
        self._sent({"claim": {}, "count": count})
        self._send({"do": "return", "call": first["call"], "value": '"won"'})
        for call in calls:
            self._expect({"event": "returned", "call": call, "value": '"won"'})

    def _fault(self, fault: dict[str, Any]) -> None:
        self.traffic.faults.append(Fault(**fault))

    def _heal(self, _: object) -> None:
        self.traffic.heal()

    def _freeze(self, what: str) -> None:
        replica = self.traffic.sent[-1][0]
        self._frozen = replica, len(self.traffic.sent)
        if what == "connections":
            self.replicas[replica].stall()
        else:
            replica.silent = True

    def _frozen_got_at_most(self, most: int) -> None:
        assert self._frozen is not None
        frozen, since = self._frozen
        got = sum(replica is frozen for replica, _ in self.traffic.sent[since:])
        assert got <= most, f"it got {got} operations"

    def _every_replica_was_used(self, _: object) -> None:
        assert {replica for replica, _ in self.traffic.sent} == set(self.replicas)

    def _requests(self, method: str) -> list[Message]:
        operations = [_readable(operation) for _, operation in list(self.traffic.sent)]
        return [operation[method] for operation in operations if method in operation]

    def _sent(self, wanted: dict[str, Any]) -> None:
        [method] = set(wanted) - {"count"}

        def enough(requests: list[Message]) -> bool:
            return sum(_matches(wanted[method], r) for r in requests) >= int(wanted.get("count", 1))

        self._wait_for(lambda: self._requests(method), enough)

    def _never_sent(self, method: str) -> None:
        assert not self._requests(method), f"got {self._requests(method)}"

    def _resent(self, method: str) -> None:
        requests = [request | {"wait": None} for request in self._requests(method)]
        assert len(requests) > 1 and all(r == requests[0] for r in requests), f"got {requests}"
        assert method != "claim" or requests[0].get("attempt_id"), "it has no attempt_id"

    def _attempt_ids(self, count: int) -> None:
        ids = {request.get("attempt_id") for request in self._requests("claim")}
        assert len(ids) == count, f"got {ids}"

    def _lookup(self) -> Message:
        request = pb.LookupRequest(scope=OPERATION, **self.record)  # type: ignore[arg-type]
        return _readable(self.server.Lookup(request, timeout=self.patience))

    def _record(self, wanted: Message) -> None:
        self._wait_for(self._lookup, lambda record: _matches(wanted, record))

    def _record_now(self, wanted: Message) -> None:
        record = self._lookup()
        assert _matches(wanted, record), f"got {record}"

    def _other(self, operation: dict[str, Any]) -> None:
        [(method, fields)] = operation.items()
        usual = {"json_payload": _PAYLOAD} if method == "claim" else {"token": self._token}
        fields = {**self.record, "scope": OPERATION, **usual, **_with_bytes(fields)}
        request = json_format.ParseDict(fields, getattr(pb, f"{method.title()}Request")())
        response = getattr(self.server, method.title())(request, timeout=120)
        if method == "claim":
            assert response.outcome == pb.OUTCOME_ACQUIRED, f"the other caller got {response}"
            self._token = response.token

    def _rows(self, count: int) -> None:
        assert (got := self.shop.rows()) == count, f"got {got}"

    def _add_receipt(self, fields: dict[str, Any]) -> None:
        self.shop.add_receipt(_PAYLOAD, **fields)

    def _receipt(self, wanted: Message | bool) -> None:
        result = self.shop.receipt(_PAYLOAD)
        got = None if result is None else _readable(result)
        assert _matches(wanted, got), f"got {got}"

    def _wait_for(self, read: Callable[[], Any], good: Callable[[Any], bool]) -> None:
        try:
            eventually(lambda: good(read()), self.patience)
        except AssertionError:
            raise AssertionError(f"last saw {read()}") from None


def _matches(wanted: Any, got: Any, name: str = "") -> bool:
    """An object matches by the members that are wanted. A list of events is a choice."""
    if isinstance(wanted, dict):
        return isinstance(got, dict) and all(_matches(v, got.get(n), n) for n, v in wanted.items())
    if isinstance(wanted, list) and name == "event":
        return got in wanted
    if isinstance(wanted, list) and name == "headers":  # A client may add its own after these.
        return isinstance(got, list) and got[: len(wanted)] == wanted
    if isinstance(wanted, str) and isinstance(got, str) and name in _JSON_FIELDS:
        try:
            return canonical_json(wanted) == canonical_json(got)
        except FingerprintError:
            return wanted == got
    return bool(wanted == got or (wanted is False and got is None))


def _readable(message: Any) -> Message:
    def convert(node: Any, name: str = "") -> Any:
        if isinstance(node, dict):
            return {name: convert(item, name) for name, item in node.items()}
        return base64.b64decode(node).decode(errors="replace") if name in _JSON_FIELDS else node

    return dict(convert(json_format.MessageToDict(message, preserving_proto_field_name=True)))


def _with_bytes(node: Any, name: str = "") -> Any:
    if isinstance(node, dict):
        return {name: _with_bytes(item, name) for name, item in node.items()}
    return base64.b64encode(node.encode()).decode() if name in ("body", "data") else node
