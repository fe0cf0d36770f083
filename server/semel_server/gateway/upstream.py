"""The upstream's HTTP client. It sends each request once, and reports one that was never sent."""

import ssl
from functools import cache
from pathlib import Path

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from semel_server.core.errors import ConfigError
from semel_server.gateway.headers import RawHeaders
from semel_server.gateway.insides.pool import Body, Pool, send
from semel_server.gateway.timings import GatewayTimings


class NotSent(Exception):
    """No connection was made, so the upstream has seen nothing of the request."""


class NotAnswered(Exception):
    """The upstream may have seen the request, and no whole answer came."""


class Upstream:
    """Sends every route's requests to the upstream, over one pool of connections."""

    def __init__(self, origin: str, tls: ssl.SSLContext | None, timings: GatewayTimings) -> None:
        url = URL(origin)
        self._scheme, self._authority = url.scheme, url.raw_authority
        self._connect_timeout = timings.connect
        self._pool = Pool(tls, timings.upstream_idle)

    async def send(
        self,
        method: str,
        path: bytes,
        query: bytes,
        headers: RawHeaders,
        body: Body,
        seconds: float,
    ) -> aiohttp.ClientResponse:
        """Send a request, and return once the response's headers are in.

        `seconds` is how long the gateway's client will wait.
        """
        url = URL.build(
            scheme=self._scheme,
            authority=self._authority,
            path=path.decode("latin-1"),
            query_string=query.decode("latin-1"),
            encoded=True,
        )
        named = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]
        request = self._pool.request(method, url, CIMultiDict(named), body)
        # This must time out before the caller's limit, which cannot tell that nothing was sent.
        timeout = _to_connect(min(self._connect_timeout, seconds / 2))
        try:
            connection = await self._pool.connect(request, timeout)
        except (aiohttp.ClientError, OSError) as error:
            raise NotSent(_cause(error)) from None
        try:
            return await send(request, connection)
        except (aiohttp.ClientError, OSError) as error:
            raise NotAnswered(_cause(error)) from None

    async def close(self) -> None:
        await self._pool.close()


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


def _cause(error: Exception) -> str:
    """Name an error for the log. aiohttp's own text may quote the request or the response."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return str(getattr(error.certificate_error, "verify_message", "bad certificate"))
    return type(getattr(error, "os_error", error)).__name__
