"""The checks of `semel doctor`, which find what weakens a deployment and say how to fix it."""

import contextlib
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from semel_server.app.recovery import reach
from semel_server.app.sealing_check import check_sealing
from semel_server.app.stores import store_urls
from semel_server.config import Config
from semel_server.config.model import is_loopback, is_loopback_host
from semel_server.core.errors import ConfigError, StoreError
from semel_server.core.timings import Timings
from semel_server.rpc.tls import Certificates
from semel_server.stores import is_postgres, store_for
from semel_server.stores.postgres.checkup import Checkup, Facts, check_up
from semel_server.stores.postgres.citus import Citus, Worker, check_shards
from semel_server.stores.redis.front import RedisFront
from semel_server.stores.redis.store import RedisStore
from semel_server.stores.redis.url import parse
from semel_server.stores.sealed import Keyring
from semel_server.stores.shards import split_shard_url
from semel_server.stores.sqlite import SqliteStore
from semel_server.trust.recovery import inspect

# In seconds. Well inside the margin by which a copy in Redis ends before its record.
MAX_SKEW = 1.0
# Transaction ids left. Postgres warns at 40,000,000, and stops writing at 3,000,000.
_WRAPAROUND_IS_NEAR = 40_000_000
_WRAPAROUND_IS_IN_SIGHT = 500_000_000

_UNREACHABLE = "Check the URL and the network. Until the store answers, no key is granted."
_USE_NTP = (
    "Run NTP on every database host. Leases and retention follow the store's clock, so a small"
    " step in it, or a failover to another clock, ends them early or late."
)


class Check(NamedTuple):
    """The result of one check, with advice if it did not pass."""

    status: Literal["ok", "warning", "failure"]
    check: str
    detail: str
    advice: str = ""


async def examine(config: Config, timings: Timings) -> dict[str, list[Check]]:
    """Run every check. Returns the results by subject: each store, Redis and the server."""
    report: dict[str, list[Check]] = {}
    shards: dict[str, dict[str, str]] = {}
    for url, name in store_urls(config).items():
        namespace, is_shard, _ = name.partition("/")
        if is_shard:
            shards.setdefault(namespace, {})[name] = url
            continue
        try:
            report[f"store {name}"] = await _store(url, timings)
        except (StoreError, ConfigError) as error:
            report[f"store {name}"] = [_unreachable(error)]
        # A store or a Redis that cannot be read is reported by its own connection check.
        with contextlib.suppress(StoreError, ConfigError):
            report[f"store {name}"] += await _contents(config, url, timings)
    for namespace, urls in shards.items():
        try:
            report |= await _shards(config, namespace, urls, timings)
        except (StoreError, ConfigError) as error:
            report[f"store {namespace}"] = [_unreachable(error)]
    if config.redis:
        report["redis"] = await _front(config.redis, timings)
    report["server"] = list(_access(config))
    return report


def _unreachable(error: StoreError | ConfigError) -> Check:
    return Check("failure", "connection", str(error).removeprefix("store: "), _UNREACHABLE)


async def _shards(
    config: Config, namespace: str, urls: dict[str, str], timings: Timings
) -> dict[str, list[Check]]:
    """Check the database, each Citus worker and each shard. A sound shard gets no line."""
    first = next(iter(urls.values()))
    await store_for(first, timings).close()  # it refuses any store but Postgres
    database, _ = split_shard_url(first)
    checkup = await check_up(database, timings)
    if checkup.facts.read_only:
        return {f"store {namespace}": list(_postgres(checkup))}
    schemas = {split_shard_url(url)[1]: name for name, url in urls.items()}
    pending, lacking, fault, citus = await check_shards(database, list(schemas), timings)
    checkup = checkup._replace(
        pending_migrations=len(pending), lacking_rights=lacking, table_fault=fault
    )
    checks = list(_postgres(checkup))
    report = {f"store {namespace}": checks}
    if citus:
        checks += _coordinator(citus, pending)
        report |= {f"store {namespace}, worker {it.address}": _worker(it) for it in citus.workers}
    sound = 0
    for name in [name for schema, name in schemas.items() if schema not in pending]:
        try:
            found = [it for it in await _contents(config, urls[name], timings) if it.status != "ok"]
        except (StoreError, ConfigError) as error:
            found = [_unreachable(error)]
        report |= {f"store {name}": found} if found else {}
        sound += not found
    if sound == len(urls):
        checks.append(Check("ok", "shards", f"all {sound} answer, and none has lost writes"))
    return report


def _coordinator(citus: Citus, pending: list[str]) -> Iterator[Check]:
    if local := [schema for schema in citus.local if schema not in pending]:
        detail = f"{len(local)} shards were made without Citus, and are still on the coordinator"
        yield Check(
            "warning", "citus", detail, "Run `semel migrate`, which copies them to workers."
        )
    else:
        yield Check("ok", "citus", f"version {citus.version}, with {len(citus.workers)} workers")
    if citus.has_statement_timeout:
        yield Check(
            "warning",
            "statement_timeout",
            "set, so a worker can commit without its standby, and a failover lose that",
            "Run: ALTER ROLE name SET statement_timeout = 0; Semel has time limits of its own.",
        )


def _worker(worker: Worker) -> list[Check]:
    if worker.checkup is None:
        advice = "Bring it back, or promote its standby. Its shards grant no key until then."
        return [Check("failure", "connection", worker.error, advice)]
    checks = [check for check in _postgres(worker.checkup) if check.check != "migrations"]
    if not worker.has_metadata:
        detail = "the worker lacks Citus's metadata, so it cannot run Semel's calls"
        advice = "On the coordinator, run: SELECT start_metadata_sync_to_all_nodes();"
        checks.append(Check("failure", "metadata", detail, advice))
    if worker.isolation != "read committed":
        detail = f"{worker.isolation} by default, so calls that race for a key fail"
        advice = "Run: ALTER ROLE name SET default_transaction_isolation = 'read committed';"
        checks.append(Check("warning", "isolation", detail, advice))
    if worker.wal_level != "logical":
        detail = f"{worker.wal_level}, so a shard cannot leave this worker while it is in use"
        checks.append(Check("warning", "wal_level", detail, "Set it to logical, and restart."))
    return checks


async def _store(url: str, timings: Timings) -> list[Check]:
    if is_postgres(url):
        return list(_postgres(await check_up(url, timings)))
    store = store_for(url, timings)
    if isinstance(store, SqliteStore):
        return [_sqlite(store)]
    assert isinstance(store, RedisStore)
    connection = Check("ok", "connection", "Redis answers")
    if await store.is_empty():
        advice = "If servers have used it, restore its data before another one starts."
        connection = Check("warning", "connection", "Redis answers, but holds no store", advice)
    return [
        connection,
        Check(
            "warning",
            "durability",
            "records are only as durable as this Redis",
            "A failover can lose acknowledged results, and then no key is granted until you accept"
            " that. Where that matters, use Postgres as the store and this Redis as --redis.",
        ),
        *_redis_tls(url),
    ]


async def _contents(config: Config, url: str, timings: Timings) -> list[Check]:
    """Check a store for lost writes, clock steps and records that need rekeying."""
    async with reach(config, url, timings) as lookout:
        loss, clock, _ = await inspect(lookout)
        findings = [Check("ok", "lost writes", "none has been found")]
        if loss:
            advice = "Run `semel recover` with the same settings."
            findings = [Check("failure", "lost writes", loss.summary, advice)]
        if clock.summary:
            advice = "Set the clock right. If it is right, run `semel recover --accept-clock`."
            status: Literal["warning", "failure"] = "failure" if clock.jump else "warning"
            findings.append(Check(status, "clock step", clock.summary, advice))
        return [
            *findings,
            Check(*await check_sealing(lookout.store, Keyring(config.encryption_keys))),
        ]


def _sqlite(store: SqliteStore) -> Check:
    try:
        store.check()
    except StoreError as error:
        advice = "Give doctor the --store or --config of your servers, or their SEMEL_* variables."
        return Check("failure", "file", str(error), advice)
    return Check("ok", "file", f"{store.path} serves this machine alone")


def _postgres(checkup: Checkup) -> Iterator[Check]:
    facts = checkup.facts
    if facts.is_standby:
        advice = "Promote it, or point the URL at the primary. A URL may list several hosts."
        yield Check("failure", "connection", "Postgres answers, but is a standby", advice)
        return
    if facts.read_only:
        advice = "Turn default_transaction_read_only off. Providers turn it on when a disk is full."
        yield Check("failure", "connection", "Postgres is a primary, but read-only", advice)
        return
    yield Check("ok", "connection", "Postgres answers, and is a primary")
    if checkup.primaries > 1:
        detail = f"{checkup.primaries} hosts accept writes, and each can grant the same key"
        yield Check("failure", "primaries", detail, "Stop the old primary now.")
    if checkup.lacking_rights:
        advice = "Grant them. A server will not start with this role."
        yield Check("failure", "role", checkup.lacking_rights, advice)
    for setting, on, harm in (
        ("fsync", facts.fsync, "a power cut can lose acknowledged results"),
        ("full_page_writes", facts.full_page_writes, "a power cut can corrupt records"),
        ("autovacuum", facts.autovacuum, "the table and its indexes grow without end"),
    ):
        if on:
            yield Check("ok", setting, "on")
        elif facts.storage_is_remote and setting != "autovacuum":
            yield Check("ok", setting, "off, because this service's storage takes its place")
        else:
            advice = (
                f"Run: ALTER SYSTEM SET {setting} = on; SELECT pg_reload_conf(); On a managed"
                " service, set it in the provider's console."
            )
            status: Literal["warning", "failure"] = "failure" if setting == "fsync" else "warning"
            yield Check(status, setting, f"off, so {harm}", advice)
    if checkup.table_fault:
        yield Check("failure", "table", checkup.table_fault, "A server will not start until then.")
    if checkup.unverified_address and not is_loopback_host(checkup.unverified_address):
        yield _exposed("Add sslmode=verify-full to the URL")
    yield _standby(facts)
    yield _wraparound(facts.transactions_left)
    yield _clock(checkup)
    if count := checkup.pending_migrations:
        advice = "Run `semel migrate` with a role that may create tables."
        yield Check("warning", "migrations", f"{count} pending", advice)
    else:
        yield Check("ok", "migrations", "none pending")


def _wraparound(left: int) -> Check:
    if left >= _WRAPAROUND_IS_IN_SIGHT:
        return Check("ok", "wraparound", "far off")
    return Check(
        "failure" if left < _WRAPAROUND_IS_NEAR else "warning",
        "wraparound",
        f"{left:,} transaction ids are left, and Postgres stops writing before they run out",
        "Drop stale replication slots, end old and prepared transactions, then run VACUUM in every"
        " database.",
    )


def _standby(facts: Facts) -> Check:
    if not facts.standby_names:
        return Check(
            "warning",
            "standby",
            "none is synchronous, so a failover can lose acknowledged results",
            "Add a standby and name it in synchronous_standby_names. Storage that is replicated"
            " synchronously below Postgres does as well, but cannot be seen from here.",
        )
    # As in "ANY 2 (a, b, c)". A plain list needs one.
    quorum = re.match(r"\s*(?:ANY|FIRST)?\s*(\d+)\s*\(", facts.standby_names, re.IGNORECASE)
    needed = int(quorum[1]) if quorum else 1
    if facts.synchronous_standbys >= needed:
        return Check("ok", "standby", f"{facts.synchronous_standbys} synchronous")
    if facts.hidden_standbys >= needed:
        detail = "one is connected, but this role may not see whether it is synchronous"
        return Check("warning", "standby", detail, "Grant pg_monitor to this role.")
    connected = facts.synchronous_standbys + facts.hidden_standbys
    return Check(
        "failure",
        "standby",
        f"commits wait for a synchronous standby: {needed} needed, {connected} connected",
        "Bring one back. Emptying synchronous_standby_names restores service without one, and"
        " another failover can then lose results.",
    )


def _clock(checkup: Checkup) -> Check:
    facts = checkup.facts
    ahead, behind = facts.now - checkup.received, checkup.sent - facts.now
    if facts.standby_clock_ahead > MAX_SKEW:
        detail = f"a standby is at least {facts.standby_clock_ahead:.1f} s ahead of the primary"
    elif ahead > MAX_SKEW:
        detail = f"Postgres is {ahead:.1f} s ahead of this machine"
    elif behind > MAX_SKEW:
        detail = f"Postgres is {behind:.1f} s behind this machine"
    else:
        return Check("ok", "clock", f"within {MAX_SKEW:g} s of this machine's")
    return Check("warning", "clock", detail, _USE_NTP)


async def _front(url: str, timings: Timings) -> list[Check]:
    try:
        front = RedisFront(url, timings)
        try:
            await front.open()
            if front.up:
                return [Check("ok", "connection", "Redis answers"), *_redis_tls(url)]
        finally:
            await front.close()
    except ConfigError as error:
        advice = "Correct the URL. A server will not start with it."
        return [Check("failure", "connection", str(error).removeprefix("redis: "), advice)]
    detail = "Redis does not answer, so every retry goes to the store"
    advice = "Check that it runs, and its address and TLS. Answers stay correct without it."
    return [Check("warning", "connection", detail, advice)]


def _redis_tls(url: str) -> Iterator[Check]:
    hosts = [host for host, _ in parse(url, "redis").addresses]
    if not url.startswith("rediss") and not all(map(is_loopback_host, hosts)):
        yield _exposed("Write rediss for redis in the URL")


def _exposed(cure: str) -> Check:
    detail = "off or unverified, so the network can read and change records"
    return Check("warning", "tls", detail, f"{cure}, unless the network itself is encrypted.")


def _access(config: Config) -> Iterator[Check]:
    if config.callers:
        yield Check("ok", "callers", f"{len(config.callers)} configured")
    elif is_loopback(config.listen):
        yield Check("ok", "callers", "none, but the server listens on loopback only")
    else:
        detail = "none, so whoever reaches the port may read, resolve and redact any record"
        yield Check("warning", "callers", detail, "Make each a token with `semel token`.")
    if config.tls_cert and config.tls_key:
        try:
            Certificates(config.tls_cert, config.tls_key, config.tls_client_ca).credentials()
        except ConfigError as error:
            yield Check("failure", "tls", str(error), "A server will not start with these files.")
        else:
            yield Check("ok", "tls", "the certificate and its key match")
    elif not is_loopback(config.listen):
        advice = "Set tls_cert and tls_key, unless a service mesh encrypts this port."
        yield Check("warning", "tls", "off, so tokens and results travel in the clear", advice)
