"""Reads every record, with the verdict that the console and `semel lookup` give."""

from collections.abc import Iterator

import grpc

from semel.v1 import admin_pb2 as pb
from semel.v1.admin_pb2_grpc import AdminServiceStub
from semel.v1.idempotency_pb2 import STATE_STARTED
from semel_server.verdict import verdict, verdict_in_list
from tests.ledger.audit import Record

_CALL = {"timeout": 60, "wait_for_ready": True}


def read_records(address: str) -> list[Record]:
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        admin = AdminServiceStub(channel)
        return [_record(admin, entry) for entry in _entries(admin)]


def _entries(admin: AdminServiceStub) -> Iterator[pb.Entry]:
    request = pb.ListRequest(namespace="default", page_size=1000)
    while True:
        page = admin.List(request, **_CALL)
        yield from page.entries
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token


def _record(admin: AdminServiceStub, entry: pb.Entry) -> Record:
    told = verdict_in_list(entry)
    if reconciled := entry.HasField("resolved"):  # Only History gives the result that was found.
        name = pb.HistoryRequest(namespace=entry.namespace, scope=entry.scope, key=entry.key)
        history = admin.History(name, **_CALL)
        entry, told = history.entry, verdict(history)
    stored = entry.record
    return Record(
        f"{entry.account}/{entry.key}",
        entry.operation,
        told.kind.value,
        told.at_least,
        told.at_most,
        is_open=entry.in_doubt or stored.state == STATE_STARTED,
        result=stored.result.body.decode() if stored.HasField("result") else None,
        reconciled=reconciled,
    )
