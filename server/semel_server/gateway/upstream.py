"""The HTTP client for the upstream: aiohttp, with every habit of a browser turned off."""

import ssl
from collections.abc import AsyncIterator
from functools import cache
from pathlib import Path

import aiohttp
from aiohttp.connector import Connection
from multidict import CIMultiDict
from yarl import URL

from semel_server.core.errors import ConfigError
from semel_server.gateway.connection import MAX_HEAD_BYTES, MAX_HEADERS
from semel_server.gateway.headers import RawHeaders
from semel_server.gateway.timings import GatewayTimings

CHUNK_BYTES = 64 * 1024


class NotSent(Exception):
    """No connection was made, so the upstream has seen nothing of the request."""


class NotAnswered(Exception):
    """The upstream may have seen the request, and no whole answer came."""


class Upstream:
    """`Proxy` sends every request through the one instance."""

    def __init__(self, origin: str, tls: ssl.SSLContext | None, timings: GatewayTimings) -> None:
        url = URL(origin)
        self._scheme, self._authority = url.scheme, url.raw_authority
        self._connect_timeout = timings.connect
        connector = aiohttp.TCPConnector(
            limit=0, ssl=tls or True, keepalive_timeout=timings.upstream_idle
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),  # or one user's cookie would go with the next
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            response_class=_Response,
            middlewares=(_send_once,),
            read_bufsize=CHUNK_BYTES,
            max_field_size=MAX_HEAD_BYTES,
            max_headers=MAX_HEADERS,
        )

    async def send(
        self,
        method: str,
        path: bytes,
        query: bytes,
        headers: RawHeaders,
        body: bytes | AsyncIterator[bytes] | None,
        seconds: float,
    ) -> aiohttp.ClientResponse:
        """Returns once the response's headers are in. The caller stops it after `seconds`."""
        url = URL.build(
            scheme=self._scheme,
            authority=self._authority,
            path=path.decode(),
            query_string=query.decode(),
            encoded=True,
        )
        return await self._session.request(
            method,
            url,
            headers=CIMultiDict([(name.decode(), value.decode()) for name, value in headers]),
            data=body,
            allow_redirects=False,
            # This must strike before the caller's limit, which cannot tell that nothing was sent.
            timeout=_to_connect(min(self._connect_timeout, seconds / 2)),
        )

    async def close(self) -> None:
        await self._session.close()


def upstream_context(ca: Path | None) -> ssl.SSLContext:
    """Verifies the upstream against `ca` alone, or without one against the system's roots."""
    try:
        context = ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise ConfigError(f"upstream_ca: no PEM certificate in {ca} ({error.strerror})") from None
    if ca:
        # Python 3.13 refuses private authorities that other programs accept.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


@cache
def _to_connect(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(connect=seconds)


class _Response(aiohttp.ClientResponse):
    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        """Reuses no connection after a 5xx.

        Servers such as uvicorn close it unannounced once a handler has raised. A request that took
        it just then would look as if it might have run, and its key would be held.
        """
        protocol = connection.protocol
        await super().start(connection)
        if self.status >= 500 and protocol is not None:
            if self.connection is None:  # The whole response is in, and so it is in the pool.
                protocol.close()
            else:
                protocol.force_close()
        return self


async def _send_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp sends a PUT or DELETE again after some of its own errors, but not after these."""
    try:
        return await send(request)
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise NotSent(_cause(error)) from None
    except (aiohttp.ClientError, OSError) as error:
        raise NotAnswered(_cause(error)) from None


def _cause(error: Exception) -> str:
    """For the log. aiohttp's own text may quote the request or the response."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return str(getattr(error.certificate_error, "verify_message", "bad certificate"))
    return type(getattr(error, "os_error", error)).__name__
