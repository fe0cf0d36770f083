"""Proxies an unprotected call message by message, with its deadline and its final status."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import grpc

from semel._for_server.grpc import Reply
from semel_server.gateway.attempts import begin_forwarding
from semel_server.gateway.grpc.call import GrpcCall
from semel_server.gateway.grpc.metadata import as_metadata, response_metadata
from semel_server.gateway.grpc.upstream import GrpcUpstream
from semel_server.gateway.insides.grpc_stream import write

# In seconds. See `_upload` and `_download`.
_WAIT_FOR_CANCELLATION = 0.1
_WAIT_FOR_STATUS = 0.05


async def pass_through(call: GrpcCall, upstream: GrpcUpstream, *, uploads: bool) -> Reply:
    """Proxy a call of any kind, and return its final status.

    On the wire every kind of method is a stream in both directions. `uploads` says that this
    one's caller may send more than one message.
    """
    metadata, context = as_metadata(begin_forwarding(call)), call.context
    stub: Any = (await upstream.connected()).stream_stream(call.path)
    sent = stub(metadata=metadata, timeout=context.time_remaining())
    upload = asyncio.create_task(_upload(call, sent, _WAIT_FOR_CANCELLATION if uploads else 0))
    try:
        await _download(sent, context)
        trailing, _ = response_metadata(await sent.trailing_metadata())
        return Reply(code=await sent.code(), details=await sent.details() or "", trailing=trailing)
    finally:
        upload.cancel()
        sent.cancel()


async def _upload(call: GrpcCall, sent: Any, patience: float) -> None:
    context = call.context
    with suppress(grpc.aio.BaseError, grpc.aio.AioRpcError):
        while isinstance(message := await context.read(), bytes):
            if not await write(sent, message):
                return
        # To a reader, a caller that has gone looks like one that has finished, and half an upload
        # would pass for whole. gRPC reports the cancellation apart, usually by the end of one more
        # read, but later on a busy machine.
        await asyncio.sleep(patience)
        await context.read()
        await sent.wait_for_connection()
        if not call.reply.cancelled():  # This task's own cancellation comes a few steps later.
            await sent.done_writing()


async def _download(sent: Any, context: Any) -> None:
    initial, _ = response_metadata(await sent.initial_metadata())
    messages: AsyncIterator[bytes] = aiter(sent)
    first = asyncio.ensure_future(_next(messages))
    try:
        # gRPC does not tell empty headers from none. A caller may be waiting for them, but its
        # retry policy applies only to a status that came with none.
        if not initial:
            await asyncio.wait([first], timeout=_WAIT_FOR_STATUS)
        if initial or not first.done():
            await context.send_initial_metadata(initial)
        message = await first
    finally:
        first.cancel()
    while message is not None:
        await context.write(message)
        message = await _next(messages)


async def _next(messages: AsyncIterator[bytes]) -> bytes | None:
    try:
        return await anext(messages, None)
    except grpc.aio.AioRpcError:
        return None
