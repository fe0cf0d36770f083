"""The two admin calls that a reconciler makes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC
from typing import Any

import grpc

from semel._attempt.doubt import Doubt
from semel._transport import wire
from semel._transport.endpoint import error_from_rpc, error_from_status
from semel._transport.session import Session
from semel._values.fingerprints import Fingerprints
from semel.errors import InvalidArgumentError, SemelError, UnavailableError
from semel.model import Result
from semel.v1 import admin_pb2 as pb
from semel.v1.admin_pb2_grpc import AdminServiceStub

_PAGE_SIZE = 1000


class Doubts:
    """One operation's records in doubt, on channels of its own. Calls raise SemelError."""

    def __init__(self, session: Session, operation: str, older_than: float, name: str) -> None:
        self._endpoint = session.transport.endpoint
        self._channels = [self._endpoint.open(target) for target in self._endpoint.targets]
        self._stubs = [AdminServiceStub(channel) for channel in self._channels]
        self._timeout = session.timeout
        self._name = name
        self._filter = pb.ListRequest(
            namespace=session.namespace,
            operation=operation,
            in_doubt=True,
            page_size=_PAGE_SIZE,
            with_checkpoints=True,  # By this the server also knows that a reconciler is alive.
        )
        self._filter.older_than.FromMicroseconds(round(older_than * 1e6))

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    async def probe(self) -> None:
        """The cheapest call that needs the reconciler role."""
        request = pb.ListRequest(key="semel-reconciler")
        request.MergeFrom(self._filter)
        await self._call("List", request)

    async def pages(self) -> AsyncIterator[list[pb.Entry]]:
        request = pb.ListRequest()
        request.CopyFrom(self._filter)
        while True:
            page = await self._call("List", request)
            yield list(page.entries)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def is_unchanged(self, entry: pb.Entry) -> bool:
        """Asked by a dry run, since the server paces every List."""
        return not has_changed(await self.resolve(entry, None, None, dry_run=True))

    async def resolve(
        self, entry: pb.Entry, result: Result | None, receipt: Fingerprints | None, *, dry_run: bool
    ) -> SemelError | None:
        """Returns the refusal, if any. There is one if the record has changed at all."""
        request = pb.ResolveRequest(
            namespace=entry.namespace,
            scope=entry.scope,
            key=entry.key,
            attempt=entry.record.attempt,
            revision=entry.revision,
            reconciler=True,
            operator=self._name,
        )
        if result is None:
            request.not_run, request.reason = True, "found that nothing happened"
        else:
            request.result.CopyFrom(wire.result_message(result))
            request.reason = "found its receipt" if receipt else "found that it happened"
        if receipt:
            request.fingerprint, request.strict_fingerprint = receipt.basic, receipt.strict
        many = pb.ResolveManyRequest(
            namespace=entry.namespace, resolutions=[request], dry_run=dry_run
        )
        try:
            (answer,) = (await self._call("ResolveMany", many)).resolutions
        except InvalidArgumentError as invalid:
            return invalid
        if not answer.HasField("error"):
            return None
        error = error_from_status(answer.error.code, answer.error.reason, answer.error.message)
        if isinstance(error, UnavailableError):
            raise error
        return error

    async def _call(self, method: str, request: object) -> Any:
        """Tries each address once, and stays with the one that answers."""
        for _ in self._stubs[1:]:
            stub = self._stubs[0]
            with suppress(UnavailableError):
                return await self._send(getattr(stub, method), request)
            if self._stubs[0] is stub:
                self._stubs = [*self._stubs[1:], stub]
        return await self._send(getattr(self._stubs[0], method), request)

    async def _send(self, method: Any, request: object) -> Any:
        """Not through `grpc.aio`, which hangs in a process that has forked."""
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(done.set)

        call = method.future(request, timeout=self._timeout, metadata=self._endpoint.metadata)
        call.add_done_callback(wake)
        await done.wait()
        try:
            return call.result()
        except grpc.RpcError as error:
            raise error_from_rpc(error) from None


def has_changed(refusal: SemelError | None) -> bool:
    """The record's owner has come back, or may yet, or someone else has settled it."""
    return refusal is not None and refusal.reason in ("RECORD_CHANGED", "NOT_IN_DOUBT")


def doubt_of(entry: pb.Entry) -> Doubt:
    return Doubt(
        namespace=entry.namespace,
        operation=entry.operation,
        account=entry.account,
        scope=entry.scope,
        key=entry.key,
        attempt=entry.record.attempt,
        since=entry.since.ToDatetime(UTC),
        labels=dict(entry.record.labels),
        checkpoint=wire.read_checkpoint(entry.record),
        http=entry.http,
        has_receipt=entry.has_receipt,
    )
