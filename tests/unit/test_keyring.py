"""Sealed values. Every later release must open these bytes, so never change them."""

import base64

import pytest

from semel_server.core import codec
from semel_server.core.errors import ConfigError, Reason
from semel_server.stores.sealed import Keyring

KEY = bytes(range(224, 256))
OTHER = "ab" * 32
SEALED = bytes.fromhex(
    "02f0d9c22e35fb1e622c25e4eb6d0bd90a00b63c5309cb096ee8fe5306"
    "93e453fd069278ae4fdd06de3e61c84c44382c4bf492"
)


@pytest.mark.parametrize(
    "text",
    [
        KEY.hex(),
        KEY.hex().upper(),
        base64.b64encode(KEY).decode(),
        base64.urlsafe_b64encode(KEY).decode().rstrip("="),
    ],
)
def test_each_spelling_of_a_key_opens_the_stored_form(text):
    assert Keyring([OTHER, text]).open(b"name", SEALED) == b"\x01value"


@pytest.mark.parametrize("text", ["", "hunter2", "ab" * 16, "zz" * 32, "é" * 43, "A" * 42 + "!="])
def test_a_bad_key_is_refused_by_its_place_and_not_shown(text):
    with pytest.raises(ConfigError, match="key 2 must be 32 bytes") as caught:
        Keyring([OTHER, text])
    assert not text or text not in str(caught.value)


def test_no_value_is_sealed_the_same_way_twice():
    rings = Keyring([OTHER]), Keyring([OTHER])
    assert len({ring.seal(b"name", b"\x01value") for ring in rings * 2}) == 4


def test_any_change_to_a_sealed_value_is_noticed():
    ring = Keyring([KEY.hex()])
    damaged = [(b"other name", SEALED), *((b"name", SEALED[:cut]) for cut in range(1, len(SEALED)))]
    for at in range(len(SEALED)):
        damaged.append((b"name", SEALED[:at] + bytes([SEALED[at] ^ 1]) + SEALED[at + 1 :]))
    for name, value in damaged:
        assert ring.open(name, value).endswith(value)


def test_a_missing_key_is_told_from_damage():
    ring = Keyring([OTHER])
    lacking = codec.why_unreadable(ring.open(b"name", SEALED))
    assert (lacking.reason, SEALED[1:5].hex() in lacking.message) == (
        Reason.STORE_UNAVAILABLE,
        True,
    )
    moved = ring.open(b"other name", ring.seal(b"name", b"\x01value"))
    assert codec.why_unreadable(moved).reason is Reason.CORRUPT_RECORD


def test_none_first_opens_and_does_not_seal():
    ring = Keyring(["None", KEY.hex()])
    assert ring.seal(b"name", b"\x01value") == ring.open(b"name", SEALED) == b"\x01value"
