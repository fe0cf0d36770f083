"""Records Django's responses, whose streams are read after the middleware has returned."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import copy_context
from typing import Any, cast

from django.http import FileResponse, HttpResponse, HttpResponseBase, StreamingHttpResponse

from semel._frameworks.wsgi import WsgiRelay, within
from semel._middleware.http.guard import HttpRun
from semel._transport.sync_async import finish

_DROPPED = "the response was read too late, after its stream was taken for abandoned"


def record_response(
    response: HttpResponseBase, run: HttpRun, loop: asyncio.AbstractEventLoop | None
) -> None:
    """End the run with a view's response: at once, or for a stream as it is read."""
    run.start(response.status_code, response.items())
    if response.streaming:
        _record_stream(cast(StreamingHttpResponse, response), run, loop)
    else:
        run.add(cast(HttpResponse, response).content, last=True)
        finish(run.close())


def _record_stream(
    response: StreamingHttpResponse, run: HttpRun, loop: asyncio.AbstractEventLoop | None
) -> None:
    """Make the response record itself as it is read, closed or dropped by another middleware."""
    relay: _SyncRelay | _AsyncRelay
    if response.is_async and loop is not None:
        relay = _AsyncRelay(cast(AsyncIterator[bytes], response.streaming_content), run, loop)
    else:
        relay = _SyncRelay(iter(response), run)
    response.streaming_content = relay
    close: Callable[[], None] = response.close

    def finish_then_close() -> None:
        # Django closes the view's generator first, and a closed one looks like a finished one.
        try:
            relay.finish()
        finally:
            close()

    response.close = finish_then_close  # type: ignore[method-assign]


class _SyncRelay:
    """Records a blocking stream as it is read, or reads it itself if nobody starts to in time."""

    def __init__(self, chunks: Iterator[bytes], run: HttpRun) -> None:
        self._relay = WsgiRelay(chunks, run)
        # Under ASGI the chunks are read elsewhere, where `semel.current()` would find nothing.
        self._context = copy_context()
        self._finished = False
        self._if_unread = threading.Timer(run.timings.grace, self.finish)
        self._if_unread.daemon = True
        self._if_unread.start()

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        self._if_unread.cancel()
        if self._finished:
            raise RuntimeError(_DROPPED)
        return self._context.run(next, self._relay)

    def finish(self) -> None:
        self._if_unread.cancel()
        self._finished = True
        self._context.copy().run(self._relay.close)


class _AsyncRelay:
    """Records an async stream from a task of its own, which a disconnect does not cancel."""

    def __init__(
        self, chunks: AsyncIterator[bytes], run: HttpRun, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._loop = loop
        self._grace = run.timings.grace
        self._queue: asyncio.Queue[bytes | BaseException] = asyncio.Queue(1)
        self._finished = False
        self._if_unread: asyncio.TimerHandle
        loop.call_soon_threadsafe(self._await_reader)
        self._pump = asyncio.run_coroutine_threadsafe(self._fill(chunks, run), loop)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if self._finished:
            raise RuntimeError(_DROPPED)
        self._if_unread.cancel()
        try:
            item = await self._queue.get()
        finally:
            self._await_reader()
        if isinstance(item, BaseException):
            raise item
        return item

    def finish(self) -> None:
        self._loop.call_soon_threadsafe(self._stop_relaying)

    def _await_reader(self) -> None:
        # Django does not close a response that it failed to send.
        self._if_unread = self._loop.call_later(self._grace, self._stop_relaying)

    def _stop_relaying(self) -> None:
        self._if_unread.cancel()
        self._finished = True
        if self._queue.full():
            self._queue.get_nowait()
        limit = self._loop.call_later(self._grace, self._pump.cancel)
        self._pump.add_done_callback(lambda _: limit.cancel())

    async def _fill(self, chunks: AsyncIterator[bytes], run: HttpRun) -> None:
        last = None
        try:
            async for chunk in chunks:
                if last is not None and chunk:
                    break  # It is past the Content-Length.
                if not run.add(chunk):
                    await self._offer(chunk)
                elif last is None:
                    last = chunk  # A generator may commit after its last chunk.
            run.add(b"", last=True)
            await asyncio.to_thread(_close, run, None)
            if last is not None:
                await self._offer(last)
            await self._offer(StopAsyncIteration())
        except asyncio.CancelledError as error:
            await asyncio.to_thread(_close, run, error)
            raise
        except Exception as error:
            await asyncio.to_thread(_close, run, error)
            await self._offer(error)

    async def _offer(self, item: bytes | BaseException) -> None:
        if self._finished:
            await asyncio.sleep(0)  # A stream that never waits must not hold the event loop.
        else:
            await self._queue.put(item)


def _close(run: HttpRun, error: BaseException | None) -> None:
    finish(run.close(error))


def stream_within(
    work: AbstractContextManager[object], response: HttpResponseBase
) -> HttpResponseBase:
    """Let the generator of a response to a request with no key call `semel.current()`."""
    if not isinstance(response, StreamingHttpResponse) or isinstance(response, FileResponse):
        return response
    chunks: Any = response.streaming_content

    async def async_chunks() -> AsyncIterator[bytes]:
        while True:
            with work:
                chunk = await anext(chunks, None)
            if chunk is None:
                return
            yield chunk

    response.streaming_content = async_chunks() if response.is_async else within(work, chunks)
    return response
