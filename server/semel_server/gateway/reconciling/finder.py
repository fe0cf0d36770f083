"""Asks a reconcile endpoint about one key."""

import ssl
from typing import Self

import aiohttp

from semel import Doubt, limits
from semel._for_server import NotKnown, Unusable
from semel_server.gateway.reconciling.answers import MessageOf, found_in, question

# JSON's escapes make a result of the largest size longer.
_ANSWER_BYTES = 6 * limits.RESULT_BYTES
# Less than servers keep an idle connection, so that none is closed just as it is used again.
_IDLE_SECONDS = 1.0


class HttpFinder:
    """Posts each key in doubt to a reconcile endpoint. Use it inside `async with`.

    The reconciler limits how many calls run at once, and how long each takes.
    """

    def __init__(
        self,
        url: str,
        secret: str,
        tls: ssl.SSLContext | None = None,
        message_of: MessageOf | None = None,
    ) -> None:
        self._url = url
        self._headers = {"Authorization": f"Bearer {secret}", "Content-Type": "application/json"}
        self._tls = tls
        self._message_of = message_of

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, ssl=self._tls or True, keepalive_timeout=_IDLE_SECONDS
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def find(self, doubt: Doubt) -> object:
        answer = bytearray()
        try:
            async with self._session.post(
                self._url, data=question(doubt), headers=self._headers, allow_redirects=False
            ) as response:
                if not 200 <= response.status <= 299:
                    raise NotKnown(f"the endpoint answered with status {response.status}")
                async for chunk in response.content.iter_any():
                    answer += chunk
                    if len(answer) > _ANSWER_BYTES:
                        raise Unusable("the answer is larger than any result may be")
        except aiohttp.ClientError as error:  # Its message may quote the URL.
            raise NotKnown(f"the endpoint gave no answer: {type(error).__name__}") from None
        return found_in(bytes(answer), doubt, self._message_of)
