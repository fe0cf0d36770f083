"""The admin RPCs that a reconciler uses: List and ResolveMany."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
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
_RESOLUTIONS = 250  # The most that one ResolveMany takes.
_UNAVAILABLE = grpc.StatusCode.UNAVAILABLE.value[0]


@dataclass
class _Check:
    """A queued dry run that asks whether one record can still be resolved, and its answer."""

    request: pb.ResolveRequest
    resolvable: bool | None = None
    error: SemelError | None = None


class DoubtsClient:
    """Lists and resolves one operation's records in doubt, over gRPC channels of its own.

    Its calls raise SemelError.
    """

    def __init__(self, session: Session, operation: str, older_than: float, name: str) -> None:
        self._endpoint = session.transport.endpoint
        self._channels = [self._endpoint.open(target) for target in self._endpoint.targets]
        self._stubs = [AdminServiceStub(channel) for channel in self._channels]
        self._timeout = session.timeout
        self._name = name
        self._unchecked: list[_Check] = []
        self._checking = asyncio.Lock()
        # Why a key's store could not be used in this pass, if one could not.
        self._store_error: UnavailableError | None = None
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
        """Checks access by making the cheapest call that needs the reconciler role."""
        request = pb.ListRequest(key="semel-reconciler")
        request.MergeFrom(self._filter)
        await self._call("List", request)

    async def pages(self) -> AsyncIterator[list[pb.Entry]]:
        """If shards or keys were passed over, it raises once it has given all the others."""
        self._store_error = None
        request = pb.ListRequest()
        request.CopyFrom(self._filter)
        missing: dict[str, None] = {}
        while True:
            page = await self._call("List", request)
            missing |= dict.fromkeys(page.missing_shards)
            yield list(page.entries)
            if not page.next_page_token:
                break
            request.page_token = page.next_page_token
        if missing:
            message = f"the round covered every shard but {', '.join(missing)}"
            raise error_from_status(_UNAVAILABLE, "STORE_UNAVAILABLE", message)
        if self._store_error:
            raise self._store_error

    async def can_resolve(self, entry: pb.Entry) -> bool:
        """Whether the record is still as it was listed, and its store answers.

        It asks with a dry run of ResolveMany, since the server rate-limits every List. Checks that
        are queued together share one call.
        """
        self._unchecked.append(check := _Check(self._request(entry, None, None)))
        async with self._checking:
            while check.resolvable is None and check.error is None:
                checks = self._unchecked[:_RESOLUTIONS]
                del self._unchecked[:_RESOLUTIONS]
                try:
                    refusals = await self._resolve([it.request for it in checks], dry_run=True)
                    for it, refusal in zip(checks, refusals, strict=True):
                        away = isinstance(refusal, UnavailableError)
                        it.resolvable = not (away or has_changed(refusal))
                except SemelError as error:
                    for it in checks:
                        it.error = error
        if check.error is not None:
            raise check.error
        return bool(check.resolvable)

    async def resolve(
        self, entry: pb.Entry, result: Result | None, receipt: Fingerprints | None, *, dry_run: bool
    ) -> SemelError | None:
        """Resolves a key with `result`, or as not run if that is None.

        Returns the server's refusal, if any. The server refuses if the record has changed at all.
        """
        request = self._request(entry, result, receipt)
        try:
            return (await self._resolve([request], dry_run=dry_run))[0]
        except InvalidArgumentError as invalid:
            return invalid

    def _request(
        self, entry: pb.Entry, result: Result | None, receipt: Fingerprints | None
    ) -> pb.ResolveRequest:
        request = pb.ResolveRequest(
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
        return request

    async def _resolve(
        self, requests: list[pb.ResolveRequest], *, dry_run: bool
    ) -> list[SemelError | None]:
        many = pb.ResolveManyRequest(
            namespace=self._filter.namespace, resolutions=requests, dry_run=dry_run
        )
        refusals: list[SemelError | None] = []
        for answer in (await self._call("ResolveMany", many)).resolutions:
            refusal = None
            if answer.HasField("error"):
                status = answer.error
                refusal = error_from_status(status.code, status.reason, status.message)
                if isinstance(refusal, UnavailableError):
                    self._store_error = refusal
            refusals.append(refusal)
        return refusals

    async def _call(self, method: str, request: object) -> Any:
        """Makes an RPC, trying each address once, and stays with the address that answers."""
        for _ in self._stubs[1:]:
            stub = self._stubs[0]
            with suppress(UnavailableError):
                return await self._send(getattr(stub, method), request)
            if self._stubs[0] is stub:
                self._stubs = [*self._stubs[1:], stub]
        return await self._send(getattr(self._stubs[0], method), request)

    async def _send(self, method: Any, request: object) -> Any:
        """Awaits a blocking stub's future, since `grpc.aio` hangs in a process that has forked."""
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
    """Whether Resolve was refused because the record changed or is not in doubt.

    That means that its owner has come back, or may yet, or that someone else has settled it.
    """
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
