"""What every store must do."""

import asyncio
import secrets
import time

import pytest
from msgspec import structs

from semel_server.core import codec
from semel_server.core.limits import FOREVER, MIB, SECOND
from semel_server.core.record import Record, Result, Status
from semel_server.stores import sieve as sieves
from semel_server.stores.base import (
    IDENTITY,
    INCARNATION,
    INSTANCE,
    PAGE_BYTES,
    STANDING,
    Mark,
    Proof,
    ProofError,
)
from semel_server.stores.sealed import Keyring
from semel_server.stores.shards import shard_urls
from semel_server.stores.sieve import Sieve
from tests.simulation.memory import Database
from tests.stores.rows import HIGHEST, LOWEST, delete, insert, numbers, read, replace, rid, write
from tests.support.citus import new_namespace
from tests.support.redis_topologies import Sentinel

POOLED = pytest.param("pgbouncer", marks=pytest.mark.extended)
CITUS = pytest.param("citus", marks=pytest.mark.citus)
KINDS = [
    "memory",
    "sqlite",
    "postgres",
    POOLED,
    "serializable",
    "shard",
    CITUS,
    "redis",
    "sentinel",
]


@pytest.fixture(scope="module")
def sentinel(certificates):
    with Sentinel(password="p@ss/word", tls=certificates) as servers:
        yield servers


@pytest.fixture(params=KINDS)
def url(request, tmp_path):
    get = request.getfixturevalue
    if request.param == "memory":
        return Database(lambda: time.time_ns() // 1000, lambda: secrets.token_hex(8))
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/semel.db"
    if request.param == "redis":
        return get("make_redis")().url
    if request.param == "sentinel":
        get("sentinel").flush()
        return get("sentinel").url
    if request.param in ("shard", "citus"):
        server = get("citus").url if request.param == "citus" else get("postgres").url()
        return shard_urls(server, new_namespace(), 2)[1]
    database = get("database")
    if request.param == "serializable":
        name = database.rpartition("/")[2]
        get("postgres").sql(f"ALTER DATABASE {name} SET default_transaction_isolation=serializable")
    return get("pgbouncer").reroute(database) if request.param == "pgbouncer" else database


@pytest.fixture
async def store(open_store, url):
    return await open_store(url)


async def test_writes_are_guarded(store):
    assert await read(store, 1, 2, 3) == {}
    assert (
        await write(store, insert(1, b"a"), insert(2, b"b"), insert(3, b"c"), version=10) == set()
    )

    wrong = [insert(1), replace(2, 9), delete(3, 11), replace(4, 10), delete(5, 10)]
    assert await write(store, *wrong, version=20) == {1, 2, 3, 4, 5}
    assert await read(store, 1, 2, 3, 4, 5) == {1: (10, b"a"), 2: (10, b"b"), 3: (10, b"c")}

    mixed = [insert(1), replace(2, 10, b"B"), delete(3, 10), insert(4, b"d")]
    assert await write(store, *mixed, version=30) == {1}
    assert await read(store, 1, 2, 3, 4) == {1: (10, b"a"), 2: (30, b"B"), 4: (30, b"d")}

    assert await write(store, replace(2, 10), insert(3, b"again"), version=40) == {2}
    assert await read(store, 3) == {3: (40, b"again")}


async def test_bytes_and_versions_come_back_exactly(store):
    bodies = [b"", b"\x00", bytes(range(256)), b"\r\n$-1\r\n'", b"\xff" * (MIB + 70_000)]
    version = 2**62 + 1  # a double cannot tell it from its neighbours
    await write(store, *[insert(n, body) for n, body in enumerate(bodies)], version=version)
    assert await read(store, *range(5)) == {n: (version, body) for n, body in enumerate(bodies)}
    assert await write(store, replace(0, version - 1), replace(1, version, b""), version=5) == {0}
    assert await read(store, 1) == {1: (5, b"")}


async def test_a_late_write_changes_nothing(store):
    await write(store, insert(1), insert(2))
    now, _ = await store.notes()
    writes = [replace(1, 1), delete(2, 1), insert(3)]
    _, lost = await store.write(writes, 2, now - 1)
    assert lost == {rid(1), rid(2), rid(3)}
    assert await read(store, 1, 2, 3) == {1: (1, b"body"), 2: (1, b"body")}
    _, lost = await store.write(writes, 2, now + 60 * SECOND)
    assert lost == set()


async def test_every_call_gives_the_time_in_microseconds(store):
    calls = [
        lambda: store.read([rid(1)]),
        lambda: store.write([insert(1)], 1, FOREVER),
        lambda: store.scan(LOWEST, HIGHEST, 1, open_only=False),
        lambda: store.due(1),
        store.notes,
    ]
    for call in calls:
        before = time.time_ns() // 1000
        now = (await call())[0]
        assert before - 1 <= now <= time.time_ns() // 1000 + 1


async def test_scan_is_ordered_by_bytes_and_bounded(store):
    ids = [1, 2, 0x7F << 248, 0x80 << 248, 2**256 - 1]
    await write(store, *[insert(n) for n in ids])

    async def scan(after, before, limit=10):
        return numbers(await store.scan(after, before, limit, open_only=False))

    assert await scan(LOWEST, HIGHEST) == ids
    assert await scan(LOWEST, HIGHEST, 2) == ids[:2]
    assert await scan(rid(1), rid(ids[4])) == ids[1:4]
    assert await scan(b"\x7f", b"\x80") == [ids[2]]
    assert await scan(b"\x80", b"\x80" + b"\xff" * 43) == [ids[3]]
    assert await scan(rid(2), rid(2)) == []


async def test_the_indexes_follow_each_write(store):
    async def indexes():
        everything = await store.scan(LOWEST, HIGHEST, 3, open_only=False)
        opened = await store.scan(LOWEST, HIGHEST, 2, open_only=True)
        return numbers(everything), numbers(opened), numbers(await store.due(2))

    now, _ = await store.notes()
    first = [insert(1, reap_at=now - 1, open=True), insert(2, reap_at=now - 2, open=True)]
    await write(store, *first, insert(3, reap_at=now + 600 * SECOND), insert(4, reap_at=now))
    assert await indexes() == ([1, 2, 3], [1, 2], [2, 1])

    await write(store, insert(3, reap_at=1, open=True), replace(4, 7, reap_at=1, open=True))
    assert await indexes() == ([1, 2, 3], [1, 2], [2, 1])

    changes = [delete(1, 1), replace(2, 1), replace(3, 1, reap_at=5, open=True)]
    await write(store, *changes, version=2)
    assert await indexes() == ([2, 3, 4], [3], [3, 4])
    assert numbers(await store.due(10)) == [3, 4]


async def test_a_page_ends_with_the_row_that_passes_its_size(store):
    fit = PAGE_BYTES // MIB
    for n in range(fit + 3):
        await write(store, insert(n, bytes(MIB), reap_at=n + 1))
    ids = [rid(n) for n in range(fit + 3)]
    scanned = await store.scan(LOWEST, HIGHEST, 99, open_only=False)
    for page in (await store.read(ids), scanned, await store.due(99)):
        assert (numbers(page), page.cut) == (list(range(fit + 1)), True)
    exact = await store.read(ids[:fit])
    assert (len(exact.rows), exact.cut) == (fit, False)


async def test_a_full_group(store):
    everything = range(2000)
    assert await write(store, *[insert(n) for n in everything[::2]]) == set()
    assert await write(store, *[insert(n) for n in everything], version=2) == set(everything[::2])
    assert list(await read(store, *everything)) == list(everything)


async def test_notes_are_guarded(store):
    name, value = "keys/é'\"", "naïve ✓"
    assert not await store.put_note(name, "x", "absent")
    assert not await store.put_note(name, "x", "")
    assert await store.put_note(name, "", None)
    assert not await store.put_note(name, "x", None)
    assert await store.put_note(name, value, "")
    assert not await store.put_note(name, "x", "")
    _, notes = await store.notes()
    notes.pop(INSTANCE, None)
    assert notes.pop(INCARNATION)
    assert notes == {IDENTITY: notes[IDENTITY], name: value}


async def test_a_write_needs_its_proof_and_leaves_its_mark(store):
    incarnation = (await store.notes())[1][INCARNATION]
    writer = 2**63 - 1
    first, second, never = Mark(writer, 1, 10), Mark(writer, 2, 20), Mark(writer - 1, 1, 5)

    async def proved(writes, held, mark, incarnation=incarnation, standing=""):
        return (await store.write(writes, 1, FOREVER, Proof(incarnation, standing, held, mark)))[1]

    assert await proved([insert(1)], [], first) == set()
    assert await store.lacking([never, first, second]) == [never, second]
    for writes in ([insert(2)], [insert(2), insert(3)]):
        for wrong in ({"held": [first, never]}, {"incarnation": "other"}, {"standing": "x"}):
            with pytest.raises(ProofError):
                await proved(writes, **({"held": [first], "mark": second} | wrong))
    assert await proved([insert(1)], [first], second) == {rid(1)}
    assert (await store.lacking([second]), await read(store, 2, 3)) == ([second], {})

    await store.put_note(STANDING, 'é"', None)
    assert await proved([insert(1), insert(2)], [first], second, standing='é"') == {rid(1)}
    with pytest.raises(ProofError):
        await store.mark(Proof(incarnation, "", [], never))
    marks = [first, second]
    while len(marks) < 70:
        marks.append(Mark(writer, len(marks) + 1, 30))
        await store.mark(Proof(incarnation, 'é"', marks[-2:-1], marks[-1]))
    assert await store.lacking([*marks, Mark(writer, 71, 40)]) == [Mark(writer, 71, 40)]
    others = [Mark(1, 1, 35), Mark(2, 7, 25), Mark(3, 1, 0)]
    for mark in others:
        await store.mark(Proof(incarnation, 'é"', [], mark))
    assert await store.latest_marks(35, 9) == [marks[-1], others[1]]
    assert await store.latest_marks(FOREVER, 2) == [others[0], marks[-1]]


async def test_a_read_needs_the_expected_incarnation(store):
    await write(store, insert(1))
    store.expect("another")
    with pytest.raises(ProofError):
        await read(store, 1, 2)
    store.expect((await store.notes())[1][INCARNATION])
    assert (await read(store, 1, 2), await read(store, 2)) == ({1: (1, b"body")}, {})


async def test_servers_that_start_together_open_one_store(open_store, url):
    stores = await asyncio.gather(*[open_store(url) for _ in range(6)])
    await write(stores[0], insert(1))
    stores.append(await open_store(url))
    (identity,) = {(await store.notes())[1][IDENTITY] for store in stores}
    assert len(identity) == 32
    assert await read(stores[-1], 1) == {1: (1, b"body")}


async def test_each_race_has_one_winner(open_store, url):
    stores = [await open_store(url) for _ in range(3)] * 2
    keys = range(40)

    async def race(make, version):
        tries = [
            write(store, *[make(n, bytes([i])) for n in keys], version=version)
            for i, store in enumerate(stores)
        ]
        losses = await asyncio.gather(*tries)
        rows = await read(stores[0], *keys)
        for n in keys:
            winners = [bytes([i]) for i, lost in enumerate(losses) if n not in lost]
            assert [(version, winner) for winner in winners] == [rows[n]]

    await race(insert, 1)
    for old in range(1, 8):
        await race(lambda n, body, old=old: replace(n, old, body), old + 1)
    notes = await asyncio.gather(*[store.put_note("n", "v", None) for store in stores])
    assert sum(notes) == 1


async def test_a_cancelled_call_leaves_no_reply_for_the_next(store):
    await write(store, insert(1, b"one"), insert(2, b"two"))
    for turns in range(1, 12):
        task = asyncio.create_task(read(store, 1))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert await read(store, 2) == {2: (1, b"two")}


async def searched(store, sieve, limit=1000, after=LOWEST, before=HIGHEST):
    numbers = []
    while after is not None:
        ids, after = await store.search(after, before, limit, sieve)
        assert len(ids) <= limit
        numbers += map(int.from_bytes, ids)
    return numbers


def body_with(scope, namespace="shop", result=b""):
    record = Record(namespace, scope, "k:7", "v1:7", Status.FINISHED, 1, 0, 0, 0, 0)
    return codec.encode(b"", structs.replace(record, result=Result(body=result)))


@pytest.mark.parametrize("namespace", ["shop", "n" * 63])
async def test_a_search_passes_an_accounts_rows_and_those_that_it_cannot_judge(store, namespace):
    accounts = ("7", "o'b%_\\é", "x" * 300)
    keyring, stranger = Keyring(["0a" * 32, "0b" * 32]), Keyring(["0c" * 32])
    operations = ["", *("p" * n for n in (29, 30, 253, 254)), "\U0001f4b3" * 200]
    ours = [f"{operation}:{account}" for operation in operations for account in accounts]
    others = ["", "7", *(scope + "7" for scope in ours), *(s.replace(":", ":1") for s in ours)]

    def stored(scope):
        large = body_with(scope, namespace, b":7" * 5000 + secrets.token_bytes(5000))
        plain = body_with(scope, namespace)
        return [
            plain,
            large,
            keyring.seal_row(b"", large),
            Keyring(["0b" * 32]).seal_row(b"", plain),
        ]

    other = body_with("charge:8", namespace)
    tagged = keyring.seal_row(b"", other)
    unjudged = [b"\x01", b"rubbish" * 20, b"\x03" + other[1:], stranger.seal_row(b"", other)]
    unjudged += [tagged[:5] + b"salt" + tagged[9:], keyring.seal_row(b"", b"\x01" + bytes(99))]
    passing = [body for scope in ours for body in stored(scope)] + unjudged
    bodies = passing + [body for scope in others for body in stored(scope)]
    await write(store, *[insert(number, body) for number, body in enumerate(bodies)])

    sieve = keyring.for_sealed_rows(Sieve(namespace, accounts))
    assert await searched(store, sieve) == list(range(len(passing)))
    sealed = [number for number, body in enumerate(bodies) if body.startswith(codec.SEALED)]
    assert set(await searched(store, Sieve(namespace, accounts))) >= set(sealed)


@pytest.mark.parametrize("rows_per_search", [1, 7, 1000])
async def test_a_search_goes_on_from_where_it_stopped(store, monkeypatch, rows_per_search):
    monkeypatch.setattr(sieves, "ROWS_PER_SEARCH", rows_per_search)
    ours = [1, 2, 8, 9, 10, 29, 30]
    scopes = {number: "charge:7" if number in ours else "charge:8" for number in range(1, 31)}
    for number in sorted(scopes, reverse=True):
        await write(store, insert(number, body_with(scopes[number])))
    sieve = Sieve("shop", ("7",))
    assert await searched(store, sieve) == await searched(store, sieve, 2) == ours
    assert await searched(store, sieve, 2, rid(1), rid(30)) == ours[1:-1]
    assert await searched(store, Sieve("shop", ("9",))) == []
