"""The keys of `encryption_keys`, and the stored form of a sealed value.

A sealed value is a format byte, the key's id, a salt, a nonce, and AES-256-GCM's output. Random
nonces are safe for only so many values under one key. So values are sealed under a key derived from
the salt, and a process draws its own salts.

A row's nonce starts with a short keyed hash of its account, the tag, by which a store can search.
The start of the salt says so. Version 0.2 drew both at random, and opens either kind.
"""

import base64
import os
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2s

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from msgspec import DecodeError, Struct, msgpack

from semel_server.core.codec import FORMAT, KEY_ID, SEALED
from semel_server.core.errors import ConfigError
from semel_server.stores.sieve import ARRAY_AT, TAG, Sieve

# In place of a key, and as its id: not sealed. A list that starts with it reads but does not seal.
NO_KEY = "none"

_KEY_BYTES = 32
_SALT_BYTES = _NONCE_BYTES = 12
_NONCE_AT = KEY_ID.stop + _SALT_BYTES
_TEXT_AT = _NONCE_AT + _NONCE_BYTES
_TAGGED = b"tag1"
_TAG_BYTES = TAG.stop - TAG.start
# The tag of a copy, and of a row whose account cannot be read. It passes every sieve.
_NO_TAG = bytes(_TAG_BYTES)
# A nonce has 80 random bits, so the chance that two of this many are equal is 2**-37.
_SEALS_PER_SALT = 2**22
# Put before a value that failed its check, so that it reads as corrupt and nothing of it is lost.
_DAMAGED = b"\x00"


class _RecordHead(Struct, array_like=True, gc=False):
    """The first fields of a record."""

    namespace: str
    scope: str


_names = msgpack.Decoder(_RecordHead).decode


class Keyring:
    """The encryption keys. It seals (encrypts) with the first, and opens (decrypts) with any.

    The wrappers of the stores and of Redis share one.
    """

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys: dict[str, bytes] = {}
        # The keys' ids, in order.
        self.ids: list[str] = []
        for position, text in enumerate(keys, 1):
            key = None if text.lower() == NO_KEY else _parse(text, position)
            key_id = _derive(key, b"id")[:4].hex() if key else NO_KEY
            self.ids.append(key_id)
            if key:
                self._keys[key_id] = key
        self.writing = self.ids[0] if self.ids else NO_KEY
        self._hashers = {
            key_id: blake2s(key=_derive(key, b"account"), digest_size=_TAG_BYTES)
            for key_id, key in self._keys.items()
        }
        self._cipher = lru_cache(1024)(self._make_cipher)
        # A key is written at least twice, moments apart.
        self._tag_of_scope = lru_cache(4096)(self._make_tag_of_scope)
        self._header = b""
        self._seals_left = 0

    def can_open(self, key_id: str) -> bool:
        return key_id == NO_KEY or key_id in self._keys

    def seal_row(self, record_id: bytes, body: bytes) -> bytes:
        """Like `seal`, with the tag of the record's account."""
        if self.writing == NO_KEY or body[:1] != FORMAT:
            return self.seal(record_id, body)
        try:
            names = _names(body[ARRAY_AT:])
        except (DecodeError, ValueError, RecursionError):
            return self.seal(record_id, body)
        return self.seal(record_id, body, self._tag_of_scope(names.namespace, names.scope))

    def is_current(self, body: bytes) -> bool:
        """Whether a row is stored as `seal_row` would store it."""
        if self.writing == NO_KEY:
            return not body.startswith(SEALED)
        return body.startswith(_start(self.writing))

    def for_sealed_rows(self, sieve: Sieve) -> Sieve:
        """The sieve, made to judge the rows that any of these keys has tagged."""
        tags = [self._tag(k, sieve.namespace, it) for k in self._keys for it in sieve.accounts]
        return sieve._replace(seals=tuple(map(_start, self._keys)), tags=(_NO_TAG, *tags))

    def seal(self, name: bytes, value: bytes, tag: bytes = _NO_TAG) -> bytes:
        """Encrypt a value, bound to the name that it is stored under. A sealed one is unchanged."""
        if self.writing == NO_KEY or value.startswith(SEALED):
            return value
        if not self._seals_left:
            self._header = _start(self.writing) + os.urandom(_SALT_BYTES - len(_TAGGED))
            self._seals_left = _SEALS_PER_SALT
        self._seals_left -= 1
        nonce = tag + os.urandom(_NONCE_BYTES - _TAG_BYTES)
        return self._header + nonce + self._cipher(self._header).encrypt(nonce, value, name)

    def open(self, name: bytes, value: bytes) -> bytes:
        """Decrypt a value. It stays sealed if its key is not here."""
        if not value.startswith(SEALED):
            return value
        if len(value) < _TEXT_AT:
            return _DAMAGED + value
        if key_id_of(value) not in self._keys:
            return value
        cipher = self._cipher(value[:_NONCE_AT])
        try:
            return cipher.decrypt(value[_NONCE_AT:_TEXT_AT], value[_TEXT_AT:], name)
        except InvalidTag:
            return _DAMAGED + value

    def _make_tag_of_scope(self, namespace: str, scope: str) -> bytes:
        return self._tag(self.writing, namespace, scope.partition(":")[2])

    def _tag(self, key_id: str, namespace: str, account: str) -> bytes:
        hasher = self._hashers[key_id].copy()
        hasher.update(f"{namespace}\0{account}".encode())
        return hasher.digest()

    def _make_cipher(self, header: bytes) -> AESGCM:
        return AESGCM(_derive(self._keys[key_id_of(header)], header))


def key_id_of(value: bytes) -> str:
    return value[KEY_ID].hex() if value.startswith(SEALED) else NO_KEY


def _start(key_id: str) -> bytes:
    return SEALED + bytes.fromhex(key_id) + _TAGGED


def _derive(key: bytes, purpose: bytes) -> bytes:
    return HKDFExpand(SHA256(), _KEY_BYTES, b"semel.seal.v1 " + purpose).derive(key)


def _parse(text: str, position: int) -> bytes:
    try:
        if len(text) == 2 * _KEY_BYTES:
            key = bytes.fromhex(text)
        else:
            key = base64.b64decode(text.rstrip("=") + "=", altchars="-_", validate=True)
    except ValueError:
        key = b""
    if len(key) != _KEY_BYTES:
        raise ConfigError(
            f"encryption_keys: key {position} must be 32 bytes in base64 or hex, as"
            ' `openssl rand -base64 32` prints, or "none"'
        )
    return key
