"""The four ways of naming a request's account. Each is a `caller` for the middleware."""

import re
from collections.abc import Awaitable, Callable
from hashlib import sha256
from typing import Any

import jwt

from semel._for_server.http import Account, NoAccount, Problem, Refusal, is_jwt
from semel.asgi import Scope
from semel_server.gateway.headers import values
from semel_server.gateway.jwt_keys import JwtKeys, VerifyingKey

AccountReader = Callable[[Scope], Account | Awaitable[Account]]
"""A function that names a request's account. It reads only the scope's headers."""

# In two parts, so that no header or single claim can name it.
SINGLE_TENANT = ("single", "tenant")

_API_KEY = re.compile(rb"(?:(bearer|token|key|api-?key) +)?(?P<key>[!-~]{16,})", re.IGNORECASE)
_BEARER = re.compile(rb"bearer +(\S+)", re.IGNORECASE)
_SEND_A_TOKEN = "Send one Authorization header with a bearer token."
# Seconds by which the issuer's clock may differ.
_LEEWAY = 5


def single_tenant(scope: Scope) -> Account:
    return SINGLE_TENANT


def _one(scope: Scope, name: bytes) -> bytes:
    """A header's value, or b"" unless it was sent exactly once.

    Of two values the upstream might believe the other, so two count as none.
    """
    found = values(scope["headers"], name)
    return found[0] if len(found) == 1 else b""


class HeaderCaller:
    """Reads the account from a header that a trusted proxy sets.

    `RequestHeaders` has already removed the header if its sender is not trusted.
    """

    def __init__(self, name: str) -> None:
        self._name = name.lower().encode()

    def __call__(self, scope: Scope) -> Account:
        return _one(scope, self._name)


class ApiKeyCaller:
    """Uses a hash of the request's API key as its account.

    Only the upstream can tell whether a key is valid. A made-up one is a new, empty account.
    """

    def __init__(self, name: str) -> None:
        self._raw_name = name.lower().encode()
        self._advice = (
            f"Send one {name} header with an API key of 16 characters or more. A JWT, a password"
            " or a signature cannot name an account here."
        )

    def __call__(self, scope: Scope) -> Account:
        if not values(scope["headers"], self._raw_name):
            raise NoAccount(self._advice)
        match = _API_KEY.fullmatch(_one(scope, self._raw_name))
        # A token or a signature changes between two tries, and then the second would run too.
        # A password could be guessed from its hash.
        if match is None or is_jwt(match["key"]):
            raise Refusal(Problem.UNAUTHENTICATED, self._advice)
        return sha256(match["key"]).hexdigest()


class JwtCaller:
    """Verifies the request's bearer JWT, and reads the account from its claims."""

    def __init__(self, keys: JwtKeys, issuer: str, audience: list[str], claims: list[str]) -> None:
        self._keys = keys
        self._issuer = issuer
        self._audience = audience
        self._claims = claims

    async def __call__(self, scope: Scope) -> Account:
        if not values(scope["headers"], b"authorization"):
            raise NoAccount(_SEND_A_TOKEN, "Bearer")
        match = _BEARER.fullmatch(_one(scope, b"authorization"))
        if match is None:
            raise _unauthenticated(_SEND_A_TOKEN, "Bearer")
        try:
            claims = await self._verified(match[1])
        except jwt.ExpiredSignatureError:
            raise _unauthenticated("The token has expired. Retry with a fresh one.") from None
        except jwt.PyJWTError:
            raise _unauthenticated("The token is not valid here.") from None
        parts: tuple[Any, ...] = tuple(claims.get(name) for name in self._claims)
        if not all(type(part) in (str, int) and part != "" for part in parts):
            raise _unauthenticated(f"The token must have {' and '.join(self._claims)}.")
        return parts

    async def _verified(self, token: bytes) -> dict[str, Any]:
        key_id = jwt.get_unverified_header(token).get("kid")
        if (claims := self._try(token, key_id)) is None:
            await self._keys.refresh()  # The issuer may have begun to use another key.
            claims = self._try(token, key_id)
        if claims is not None:
            return claims
        if self._keys.failing and not self._keys.candidates(key_id):
            detail = "The keys that verify tokens cannot be read. Retry with the same key."
            raise Refusal(Problem.UNAVAILABLE, detail, 1)
        raise jwt.InvalidSignatureError

    def _try(self, token: bytes, key_id: object) -> dict[str, Any] | None:
        """Verify a token with the known keys, and return its claims.

        Returns None if no key signed the token, and raises if its claims are wrong.
        """
        for key in self._keys.candidates(key_id):
            try:
                return self._decode(token, key)
            except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError, jwt.InvalidKeyError):
                continue
        return None

    def _decode(self, token: bytes, key: VerifyingKey) -> dict[str, Any]:
        claims = jwt.decode(
            token,
            key.key,
            key.algorithms,
            # Many issuers write a number as `sub`, which PyJWT would refuse.
            {
                "require": ["exp"],
                "verify_sub": False,
                "verify_jti": False,
                "verify_iat": False,
                "verify_aud": False,
            },
            issuer=self._issuer,
            leeway=_LEEWAY,
        )
        # Cognito's access tokens have no `aud`. They name the app that they are for in `client_id`.
        audience = claims.get("aud", claims.get("client_id"))
        names = audience if isinstance(audience, list) else [audience]
        if not any(name in self._audience for name in names):
            raise jwt.InvalidAudienceError
        return claims


def _unauthenticated(detail: str, challenge: str = 'Bearer error="invalid_token"') -> Refusal:
    return Refusal(Problem.UNAUTHENTICATED, detail, challenge=challenge)
