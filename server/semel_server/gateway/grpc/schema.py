"""Keeps the gateway's copy of a gRPC service's message types up to date.

A fingerprint names a request's fields. So a gateway whose types were out of date would take a true
retry for another request, if the first had gone through a newer gateway or an interceptor.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import Message

from semel_server.core.errors import ConfigError
from semel_server.gateway.grpc.catalog import Catalog, MethodTypes, has_unknown_fields, parsed
from semel_server.gateway.grpc.reflection import NoReflection, Reflection
from semel_server.gateway.timings import GatewayTimings
from semel_server.gateway.upstream import NotSent

log = logging.getLogger(__name__)

# Callers choose these names, so their number is bounded.
_MOST_PACKED_TYPES = 100


class Schema:
    """A service's types as read from a descriptor file, which never change."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog

    async def method(self, path: str) -> MethodTypes | None:
        return self.catalog.methods.get(path)

    async def request(self, path: str, method: MethodTypes, data: bytes) -> Message | None:
        """Parse a request, or return None."""
        return parsed(method.request, data)

    async def learn_packed_types(self, request: Message) -> None:
        """Load the types in a request's `Any` fields, before it is fingerprinted."""


class ReflectedSchema(Schema):
    """A service's types as read from its reflection. While it is down, the last ones are used.

    They are read again at intervals, and when a call has a method or a field that they lack. A
    method raises NotSent if it cannot do without the service.
    """

    def __init__(self, reflection: Reflection, timings: GatewayTimings) -> None:
        super().__init__(Catalog())
        self._reflection = reflection
        self._timings = timings
        self._reading = asyncio.Lock()
        self._files: dict[str, FileDescriptorProto] = {}
        self._read_at = self._failed_at = -math.inf
        self._packed: set[str] = set()
        """The types that were found for `Any` fields."""
        self._absent: set[str] = set()
        """Those that the service does not know either."""

    async def open(self) -> None:
        try:
            await self._read()
        except NoReflection as error:
            raise ConfigError(
                f"upstream: its reflection answers {error}, so the gateway cannot read requests;"
                " turn reflection on, or give --descriptors"
            ) from None
        except NotSent as error:
            log.warning("types_not_read", extra={"cause": str(error)})

    async def follow(self) -> None:
        while True:
            known = bool(self.catalog.methods)
            await asyncio.sleep(
                self._timings.types_refresh if known else self._timings.types_cooldown
            )
            with suppress(NotSent):
                await self._refresh()

    async def method(self, path: str) -> MethodTypes | None:
        if path not in self.catalog.methods:
            await self._refresh()
        return self.catalog.methods.get(path)

    async def request(self, path: str, method: MethodTypes, data: bytes) -> Message | None:
        request = parsed(method.request, data)
        if request is None or has_unknown_fields(request):
            with suppress(NotSent):
                await self._refresh()
            request = parsed(self.catalog.methods.get(path, method).request, data)
        return request

    async def learn_packed_types(self, request: Message) -> None:
        catalog, asked = self.catalog, set[str]()
        while len(asked) < _MOST_PACKED_TYPES and (
            names := catalog.missing_types(request) - self._absent - asked
        ):
            names = set(sorted(names)[:_MOST_PACKED_TYPES])
            asked |= names
            try:
                catalog.add(await self._reflection.files(names))
            except NoReflection as error:
                raise NotSent(f"reflection: {error}") from None
            self._packed |= (found := set(filter(catalog.knows, names)))
            if len(self._absent) < _MOST_PACKED_TYPES:
                self._absent |= names - found
            if catalog is not self.catalog:
                catalog, asked = self.catalog, set()

    async def _refresh(self) -> None:
        """Read the types again. Calls that arrive during a read wait, and share its result."""
        arrived = time.monotonic()
        async with self._reading:
            if arrived - self._read_at < self._timings.types_cooldown:
                return
            if arrived < self._failed_at:
                raise NotSent("reflection: no answer")
            try:
                await self._read()
            except NotSent:
                self._failed_at = time.monotonic()
                raise
            except NoReflection as error:
                self._read_at = time.monotonic()
                advice = "turn reflection on, or give --descriptors"
                log.error("no_reflection", extra={"cause": str(error), "advice": advice})

    async def _read(self) -> None:
        services = await self._reflection.services()
        files = await self._reflection.files([*services, *self._packed])
        self._absent, self._read_at = set(), time.monotonic()
        if files != self._files:
            self._files, self.catalog = files, Catalog()
            self.catalog.add(files)
            for name, cause in self.catalog.unusable.items():
                log.error("types_unusable", extra={"file": name, "cause": cause})
