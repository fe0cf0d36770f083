"""The keys that verify JWTs, from a file or a JWKS address, kept up to date."""

import asyncio
import codecs
import json
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import jwt
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from semel_server.core.errors import ConfigError
from semel_server.gateway.timings import GatewayTimings

log = logging.getLogger(__name__)

_MAX_DOCUMENT_BYTES = 1024 * 1024
_UNUSABLE = (ValueError, LookupError, TypeError, UnsupportedAlgorithm, jwt.PyJWTError)


@dataclass(frozen=True)
class VerifyingKey:
    """A key that verifies JWTs, and the algorithms that it accepts.

    The key decides which algorithms are accepted. A token's own `alg` is never trusted.
    """

    id: str | None
    key: Any
    algorithms: Sequence[str]


class JwtKeys:
    """Loads and refreshes the keys with which `JwtCaller` verifies tokens."""

    def __init__(self, source: str, timings: GatewayTimings) -> None:
        self._source = source
        self._remote = "://" in source
        self._timings = timings
        self._keys: list[VerifyingKey] = []
        self._read_at = float("-inf")
        self._reading = asyncio.Lock()
        self.failing = False

    async def open(self) -> None:
        """Read the keys for the first time.

        A bad file stops the start. An address may only be down, so that does not.
        """
        cause = await self._read()
        if cause and not self._remote:
            raise ConfigError(f"caller_jwt: {self._source}: {cause}")

    async def follow(self) -> None:
        """Read the keys at intervals, so that one which was withdrawn stops working."""
        while True:
            await asyncio.sleep(self._timings.keys_refresh)
            await self.refresh()

    def candidates(self, key_id: object) -> list[VerifyingKey]:
        return [key for key in self._keys if key_id is None or key.id in (None, key_id)]

    async def refresh(self) -> None:
        async with self._reading:
            if time.monotonic() - self._read_at >= self._timings.keys_cooldown:
                await self._read()

    async def _read(self) -> str | None:
        """Read the keys, or return why that failed. The last good ones then stay."""
        cause = None
        try:
            text = await self._fetch() if self._remote else Path(self._source).read_bytes()
            self._keys = self._parse(text.removeprefix(codecs.BOM_UTF8))
        except aiohttp.ClientResponseError as error:
            cause = f"the address answered {error.status}"
        except (OSError, aiohttp.ClientError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
        except _UNUSABLE:  # Their text may quote a secret.
            cause = "it must hold a PEM public key or certificate, or a JWKS with a signing key"
        self._read_at, self.failing = time.monotonic(), cause is not None
        if cause and (self._remote or self._keys):
            log.warning("jwt_keys_not_read", extra={"cause": cause})
        return cause

    async def _fetch(self) -> bytes:
        timeout = aiohttp.ClientTimeout(total=self._timings.keys_fetch)
        async with (
            aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session,
            # A redirect could lead away from https.
            session.get(self._source, allow_redirects=False) as response,
        ):
            text = b""
            while len(text) <= _MAX_DOCUMENT_BYTES and (chunk := await response.content.readany()):
                text += chunk
            return text

    def _parse(self, text: bytes) -> list[VerifyingKey]:
        if b"-----BEGIN " in text and not text.lstrip().startswith(b"{"):
            return [_pem_key(text)]
        keys = [
            VerifyingKey(key.key_id, _public(key.key), [key.algorithm_name])
            for key in jwt.PyJWKSet(json.loads(text)["keys"]).keys
            # A shared secret that is published at an address is known to everyone.
            if key.public_key_use in (None, "sig") and not (self._remote and key.key_type == "oct")
        ]
        if not keys:
            raise ValueError("no signing key")
        return keys


def _public(key: Any) -> Any:
    return key.public_key() if hasattr(key, "public_key") else key


def _pem_key(text: bytes) -> VerifyingKey:
    certified = b"-----BEGIN CERTIFICATE" in text
    key = x509.load_pem_x509_certificate(text).public_key() if certified else None
    public = key or load_pem_public_key(text)
    if isinstance(public, rsa.RSAPublicKey):
        return VerifyingKey(None, public, ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"])
    if isinstance(public, ec.EllipticCurvePublicKey):
        return VerifyingKey(None, public, ["ES256", "ES384", "ES512"])
    return VerifyingKey(None, public, ["EdDSA"])
