"""Stored formats. Every later release must read these bytes, so never change them."""

from types import SimpleNamespace
from zlib import crc32

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack
from msgspec.structs import replace

from semel_server.core import codec, rules
from semel_server.core.commands import Actor, Answer, Lookup, Policy, Redact, Renew, Verdict
from semel_server.core.machine import THIS_MACHINE
from semel_server.core.record import (
    Action,
    Checkpoint,
    Counts,
    Event,
    Observed,
    Record,
    Result,
    Source,
    Status,
    Tally,
    record_id,
)
from semel_server.engine.copies import Copies
from semel_server.engine.front_calls import FrontCalls
from semel_server.trust.state import CopyAccess

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)

NOW = 1_700_000_000_000_000
ID = bytes.fromhex("37a8eec13bf8b157c4238eef7aee5aa722f55dcc395f5811f94401206bfa7b5d")
# Every field is set, and no two neighbours are alike.
RECORD = Record(
    namespace="default",
    scope="scope",
    key="order-42",
    fingerprint="v1:f",
    status=Status.FINISHED,
    attempt=3,
    created_at=NOW - 2,
    updated_at=NOW - 1,
    expires_at=NOW + 10**11,
    forget_at=NOW + 10**12,
    token="token",
    attempt_id="attempt",
    lease=30_000_000,
    lease_ends_at=NOW + 1,
    previous_unknown=False,
    hold=True,
    result=Result(code=402, headers=(("a", "é"),), body=b"\0\xff", failed=True, omitted=False),
    checkpoint=Checkpoint(sequence=7, data=b"step"),
    message="declined",
    revoked=((1, "old"),),
    history=(Event(at=NOW, action=Action.REDACTED, attempt=2, who="ana", where="us", note="why"),),
)
RECORD_BYTES = bytes.fromhex(
    "01f94369b3dc0015a764656661756c74a573636f7065a86f726465722d3432a476313a660203cf00060a2418"
    "1e3ffecf00060a24181e3fffcf00060a3b60952800cf00060b0cecc35000a5746f6b656ea7617474656d7074"
    "ce01c9c380cf00060a24181e4001c2c395cd01929192a161a2c3a9c40200ffc3c29207c40473746570a86465"
    "636c696e6564919201a36f6c649196cf00060a24181e40000a02a3616e61a27573a3776879"
)
COPY_KEY = b"semel:0123456789abcdef0123456789abcdef:" + ID
COPY_BYTES = bytes.fromhex(
    "01a1f1a9e293cf00060a24181e4000cf00060a24eeb1e400dc0015a764656661756c74a0a0a476313a660203"
    "cf00060a24181e3ffecf00060a24181e3fffcf00060a3b60952800cf00060b0cecc35000a0a0ce01c9c380cf"
    "00060a24181e4001c2c395cd01929192a161a2c3a9c40200ffc3c29207c40473746570a86465636c696e6564"
    "9090"
)


def test_record_ids():
    assert record_id("default", "", "order-42") == ID
    assert record_id("payments", "charge:acme", "clé 😀") == bytes.fromhex(
        "df384ae9a9e42c13481b4aed573a1ce7ffe1fe700bc1c2ca829f5b5d1aba9136"
    )


def test_record_bytes():
    assert codec.decode_record(ID, RECORD_BYTES) == RECORD
    with_longer_event = RECORD_BYTES[8:].replace(b"\x91\x96", b"\x91\x99")
    assert codec.encode(ID, RECORD)[8:].startswith(with_longer_event)


def test_enum_numbers():
    statuses = "STARTED FINISHED RETRYABLE UNKNOWN TOMBSTONE"
    actions = (
        "GRANTED TAKEN_OVER COMPLETED FAILED_RETRYABLE FAILED_FINAL FAILED_UNKNOWN"
        " LATE_COMPLETE_REFUSED RESOLVED_WITH_RESULT RESOLVED_AS_NOT_RUN REDACTED CORRECTED ERASED"
        " RAN_UNPROTECTED"
    )
    sources = "WORK RECONCILED ADOPTED RECEIPT"
    for enum, names in ((Status, statuses), (Action, actions), (Source, sources)):
        for number, name in enumerate(names.split(), 1):
            assert enum[name] == number


async def test_redis_copies_and_their_key():
    class Front:
        up = True

        async def get(self, keys):
            return []

        async def put(self, entries):
            self.entries = entries

    front, access = Front(), CopyAccess("0123456789abcdef" * 2, branch="its branch")
    trust = SimpleNamespace(writes_copies=True, copies=access)
    link = SimpleNamespace(trust=trust, machine=THIS_MACHINE)
    cache = Copies(FrontCalls(front, THIS_MACHINE.monotonic), link, "", lambda namespace: 0)
    lookup = Lookup(ID, Policy("default"), "scope", "order-42", Actor("ana", "us"))
    cache.keep([(lookup, Answer(Verdict.LOOKUP, RECORD, NOW))])
    await cache.write()
    (entry,) = front.entries
    assert entry.key == COPY_KEY
    copy = codec.decode_copy(COPY_KEY, COPY_BYTES)
    record = replace(copy.record, strict_fingerprint="", scope=RECORD.scope)
    written = replace(copy, record=record, whole=True, branch="its branch")
    assert codec.decode_copy(COPY_KEY, entry.value) == written
    assert copy.record != record, "the first release's copy may have lost a strict fingerprint"
    assert (copy.copied_at, copy.valid_until) == (NOW, NOW + 3_600_000_000)
    assert (copy.record.fingerprint, copy.record.result) == ("v1:f", RECORD.result)


def sealed(packed):
    """Bytes with a right checksum, so that they reach the parser."""
    return b"\x01" + crc32(ID + packed).to_bytes(4) + packed


LATER_FIELDS = ["v2:s", False, True, True, 5, True, False, ["id-2"], [[1, "id-1"]]]
LATER_FIELDS += [
    [["order", "42"]],
    [2, ["id-3"]],
    3,
    [NOW, 4, 9, 1, [1, 2, 3, 4, 5, True], b"\2", 2],
]
RESULT, CHECKPOINT, HISTORY = 16, 17, 20


def every_field():
    fields = [*msgpack.decode(RECORD_BYTES[5:]), *LATER_FIELDS]
    fields[HISTORY][0] += [3, 201, True]
    return fields


def test_the_fields_that_follow_the_history():
    packed = msgpack.encode(every_field())
    record = replace(
        RECORD,
        strict_fingerprint="v2:s",
        has_receipt=True,
        http=True,
        retention=5,
        checkpoint_erased=True,
        withdrawn=("id-2",),
        taken_over=((1, "id-1"),),
        labels=(("order", "42"),),
        observed=Observed(runs=2, attempt_ids=("id-3",)),
        erased_attempt=3,
        tally=Tally(NOW, 4, 9, 1, Counts(1, 2, 3, 4, 5, True), b"\2", 2),
        history=(replace(RECORD.history[0], source=3, code=201, reconciling=True),),
    )
    assert codec.decode_record(ID, sealed(packed)) == record
    assert codec.encode(ID, record) == sealed(packed)


def from_a_later_release():
    fields = [*every_field(), None, {"new": [b"\1"]}]
    fields[RESULT].append("in the result")
    fields[CHECKPOINT].append("in the checkpoint")
    fields[HISTORY] += [[NOW, 99, 1, "bo", "eu", "an unknown action", 99, 0, None, "in the event"]]
    return fields


def rewritten(fields, kind, *arguments):
    record = codec.decode_record(ID, sealed(msgpack.encode(fields)))
    command = kind(ID, Policy("default"), "scope", "order-42", Actor("ana", "us"), *arguments)
    return msgpack.decode(codec.encode(ID, rules.decide(record, command, NOW)[0])[5:])


def test_what_a_later_release_added_survives_a_rewrite():
    fields = from_a_later_release()
    fields[4] = Status.STARTED
    after = rewritten(fields, Renew, "token", 1)
    assert after[RESULT:] == fields[RESULT:]


def test_a_redaction_keeps_nothing_unknown_of_the_result():
    fields = from_a_later_release()
    after = rewritten(fields, Redact, "why")
    assert after[RESULT] == [402, [], b"", True, True]
    assert (after[HISTORY][:2], after[HISTORY + 1 :]) == (fields[HISTORY], fields[HISTORY + 1 :])


def test_a_later_releases_copy_is_read():
    packed = msgpack.encode([1, 2, from_a_later_release(), True, "new"])
    copy = codec.decode_copy(ID, sealed(packed))
    assert (copy.whole, copy.record.result.body) == (True, RECORD.result.body)
    assert codec.decode_copy(ID, codec.encode(ID, copy)) == copy


def test_an_unknown_status_is_never_guessed_at():
    fields = from_a_later_release()
    fields[4] = 99
    assert codec.decode_record(ID, sealed(msgpack.encode(fields))) is None


def test_a_record_under_another_id_is_not_believed():
    assert codec.decode_record(record_id("default", "", "order-43"), RECORD_BYTES) is None


def test_every_flipped_bit_and_every_cut_is_noticed():
    for position in range(len(RECORD_BYTES)):
        assert codec.decode_record(ID, RECORD_BYTES[:position]) is None
        for bit in range(8):
            damaged = bytearray(RECORD_BYTES)
            damaged[position] ^= 1 << bit
            assert codec.decode_record(ID, bytes(damaged)) is None


@pytest.mark.parametrize(
    "extra", [b"\x91" * 500_000 + b"\x00", b"\xdd\xff\xff\xff\xff"], ids=["deep", "vast"]
)
def test_a_monstrous_extra_field_is_corruption(extra):
    packed = b"\xdc\x00\x1f" + RECORD_BYTES[8:] + msgpack.encode(LATER_FIELDS)[1:] + extra
    assert codec.decode_record(ID, sealed(packed)) is None


times = st.integers(0, 2**63 - 1)
text = st.text(max_size=8)
records = st.builds(
    Record,
    *[text] * 4,
    st.sampled_from(Status),
    *[times] * 5,
    result=st.none()
    | st.builds(
        Result,
        st.integers(-(2**31), 2**31 - 1),
        st.lists(st.tuples(text, text), max_size=3).map(tuple),
        st.binary(),
        st.booleans(),
        st.booleans(),
    ),
    checkpoint=st.none() | st.builds(Checkpoint, times, st.binary()),
    message=text,
)


@seeded
@given(records)
def test_any_record_comes_back_the_same(record):
    assert codec.decode_record(ID, codec.encode(ID, record)) == record


@seeded
@given(st.integers(5, len(RECORD_BYTES)), st.integers(0, 8), st.binary(max_size=8))
def test_no_bytes_make_the_decoder_raise(position, removed, added):
    data = sealed(RECORD_BYTES[5:position] + added + RECORD_BYTES[position + removed :])
    if record := codec.decode_record(ID, data):
        assert codec.decode_record(ID, codec.encode(ID, record)) == record
    assert codec.decode_copy(ID, data) is None
