"""Held connections to one Redis process.

These are redis-py's bare connections. Its clients add a pool checkout, retries and five-second
timeouts to each call, and its Cluster client stalls every key while one node is away.
"""

import asyncio
import ssl
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.resources import files
from typing import Any

import hiredis
import redis
from redis import exceptions
from redis.asyncio import Connection, SSLConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from semel_server.core.errors import ConfigError, StoreError
from semel_server.stores.redis.url import Address
from semel_server.stores.watchdog import Watchdog

Command = tuple[bytes | int | str, ...]

_pack: Callable[[Any], bytes] = hiredis.pack_command
_BARE = {
    "protocol": 2,
    "driver_info": None,
    "socket_timeout": None,
    "socket_connect_timeout": None,
    "retry": Retry(NoBackoff(), 0),
}
# The codes with which a Redis that is set up rightly refuses calls for a while.
_PASSING = ("BUSY", "CLUSTERDOWN", "MASTERDOWN", "MISCONF", "NOREPLICAS", "OOM", "READONLY")


class MisconfiguredError(StoreError):
    """Redis is there, but the URL or the login is wrong for it. Waiting will not help."""


def script(*names: str) -> bytes:
    """Lua files, joined, without comments. Sent whole with EVAL, they never meet NOSCRIPT."""
    folder = files("semel_server.stores.redis") / "lua"
    text = b"".join((folder / f"{name}.lua").read_bytes() for name in names)
    lines = (line.strip() for line in text.splitlines())
    return b"\n".join(line for line in lines if not line.startswith(b"--"))


def most_telling(errors: Iterable[StoreError]) -> StoreError:
    return max(errors, key=lambda error: isinstance(error, MisconfiguredError))


class Node:
    """Holds one connection for each call that has overlapped. It never sends a command twice."""

    def __init__(self, address: Address, options: Mapping[str, Any], kind: str = "Redis") -> None:
        if redis.VERSION < (8,):
            raise ConfigError(
                f"Redis needs redis-py 8 or later, not {redis.__version__}: install the `server`"
                " extra"
            )
        self.address = address
        self.name = f"{kind} at {address[0]}:{address[1]}"
        self._options = options
        self._idle: list[Connection] = []
        self._generation = 0
        self._has_answered = False

    async def call(self, commands: Sequence[Command], seconds: float) -> list[Any]:
        """A reply to each command, an error reply as a ResponseError. Or else StoreError."""
        generation = self._generation
        connection = self._idle.pop() if self._idle else self._new_connection()
        request = b"".join(map(_pack, commands))
        replies: list[Any] = []
        task = asyncio.current_task()
        assert task is not None
        watchdog = Watchdog(seconds, task.cancel)
        try:
            if await _is_stale(connection):
                await connection.disconnect(nowait=True)
            # This connects first, if it has to.
            await connection.send_packed_command(request, check_health=False)
            for _ in commands:
                try:
                    replies.append(await connection.read_response())
                except exceptions.ResponseError as error:
                    replies.append(error)
        except BaseException as error:
            watchdog.cancel()
            timed_out = watchdog.expired and not task.uncancel()
            # A reply may still come, and must not be taken for the next call's.
            await connection.disconnect(nowait=True)
            if timed_out:
                failure = StoreError(f"{self.name}: no answer in {seconds:g} s")
            elif isinstance(error, (exceptions.RedisError, OSError)):
                failure = self.failure(error)
            else:
                raise
            await self.disconnect()
            # Its subclasses, such as a wrong login, are answers.
            hung_up = type(error) is exceptions.ConnectionError and type(failure) is StoreError
            if hung_up and (lack := await self._lack(seconds)):
                failure = MisconfiguredError(f"{self.name}: it wants {lack}")
            raise failure from None
        watchdog.cancel()
        self._has_answered = True
        if generation == self._generation:
            self._idle.append(connection)
        else:
            await connection.disconnect(nowait=True)
        return replies

    async def ask(self, commands: Sequence[Command], seconds: float) -> list[Any]:
        """Like `call`, but an error reply raises StoreError too."""
        replies = await self.call(commands, seconds)
        for reply in replies:
            if isinstance(reply, exceptions.ResponseError):
                if isinstance(reply, exceptions.ReadOnlyError):
                    await self.disconnect()  # its name may lead to the new master by now
                raise self.failure(reply)
        return replies

    async def disconnect(self) -> None:
        """Close every connection, those in use as their calls end. A later call makes a new one."""
        self._generation += 1
        while self._idle:
            await self._idle.pop().disconnect(nowait=True)

    def failure(self, error: Exception) -> StoreError:
        if isinstance(error, exceptions.AuthenticationError):
            hint = " (see sentinel_password)" if self.name.startswith("Sentinel") else ""
            return MisconfiguredError(f"{self.name}: wrong or missing user or password{hint}")
        if isinstance(error.__cause__, ssl.SSLCertVerificationError):
            problem = error.__cause__.verify_message
            return MisconfiguredError(f"{self.name}: its certificate is not trusted: {problem}")
        if isinstance(error, (exceptions.AskError, exceptions.ClusterCrossSlotError)):
            return MisconfiguredError(f"{self.name}: it is a Cluster node; see redis+cluster://")
        if isinstance(error, exceptions.InvalidResponse):
            return MisconfiguredError(f"{self.name}: what answers there is not Redis")
        # Redis quotes the arguments of a command that it does not know, even those of AUTH.
        message = f"{self.name}: {' '.join(str(error).partition(', with args')[0].split())}"
        if isinstance(error, exceptions.ResponseError):
            code = error.status_code or str(error).partition(" ")[0]
            if code not in _PASSING:
                return MisconfiguredError(message)
        return StoreError(message)

    async def _lack(self, seconds: float) -> str:
        """What the URL lacks for a Redis that has never answered, if a TLS handshake shows it.

        Such a Redis only hangs up, which looks like an outage. Nothing is sent but the handshake.
        """
        if self._has_answered or self._options.get("ssl_certfile"):
            return ""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # It trusts nobody.
        if "ssl_check_hostname" in self._options:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        try:
            async with asyncio.timeout(seconds):
                reader, writer = await asyncio.open_connection(*self.address, ssl=context)
                try:
                    await reader.read(1)  # TLS 1.3 refuses a client only after the handshake.
                finally:
                    writer.transport.abort()
        except ssl.SSLCertVerificationError:
            return "TLS; write rediss for redis"
        except OSError as error:
            if "CERTIFICATE_REQUIRED" in str(error):
                return "a client certificate; add ssl_certfile and ssl_keyfile to the URL"
        return ""

    def _new_connection(self) -> Connection:
        kind = SSLConnection if "ssl_check_hostname" in self._options else Connection
        options: dict[str, Any] = {**_BARE, **self._options}
        return kind(host=self.address[0], port=self.address[1], **options)


async def _is_stale(connection: Connection) -> bool:
    """Whether Redis closed the connection while it was idle. This makes no system call."""
    try:
        return connection.is_connected and await connection.can_read()
    except exceptions.ConnectionError:
        return True
