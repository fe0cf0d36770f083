"""Reads what `semel doctor` needs to know of a database's shards, and of Citus if it has that."""

import json
import time
from collections.abc import Sequence
from typing import NamedTuple

import psycopg

from semel_server.core.errors import StoreError
from semel_server.core.timings import Timings
from semel_server.stores.postgres import schema
from semel_server.stores.postgres.checkup import Checkup, Facts, facts_query
from semel_server.stores.postgres.connect import Connection, Hosts, describe

_TIMEOUT = 10.0
_CITUS = """SELECT
    (SELECT extversion FROM pg_extension WHERE extname = 'citus'),
    current_setting('statement_timeout') <> '0',
    ARRAY(SELECT schemaid::regnamespace::text FROM pg_dist_schema)"""
_WORKERS = """SELECT nodename || ':' || nodeport, success, result, hasmetadata AND metadatasynced
    FROM run_command_on_workers(%s) JOIN pg_dist_node USING (nodename, nodeport) ORDER BY 1"""
_ON_WORKER = """SELECT to_json(ROW(
    current_setting('wal_level'), current_setting('default_transaction_isolation'), facts.*
    )) FROM ({}) facts"""


class Worker(NamedTuple):
    address: str
    # Why it could not be asked. The rest is then unknown.
    error: str
    checkup: Checkup | None = None
    wal_level: str = ""
    isolation: str = ""
    has_metadata: bool = False


class Citus(NamedTuple):
    version: str
    has_statement_timeout: bool
    workers: list[Worker]
    # The shards' schemas that the coordinator still holds.
    local: list[str]


class ShardsCheckup(NamedTuple):
    # The schemas that do not exist or need a migration.
    pending: list[str]
    lacking_rights: str
    table_fault: str
    citus: Citus | None


async def check_shards(url: str, schemas: Sequence[str], timings: Timings) -> ShardsCheckup:
    connection = await Hosts(url, timings).connect()
    try:
        with schema.cut_off_after(connection, _TIMEOUT + 0.1 * len(schemas), StoreError):
            async with connection:
                citus = None
                if await schema.uses_citus(connection):
                    citus = await _citus(connection, schemas)
                pending, lacking, fault = [], "", ""
                # A shard's ledger is on its worker.
                reachable = citus is None or not any(worker.error for worker in citus.workers)
                for name in schemas if reachable else ():
                    async with connection.transaction():
                        await connection.execute(f"SET LOCAL search_path = {name}".encode())
                        pending += [name] * bool(await schema.pending(connection))
                        lacking = lacking or await schema.lacking_rights(connection)
                        if not fault and (found := await schema.table_fault(connection)):
                            fault = f"in {name}, {found}"
                return ShardsCheckup(pending, lacking, fault, citus)
    except psycopg.Error as error:
        raise StoreError(f"Postgres: {describe(error)}") from None


async def _citus(connection: Connection, schemas: Sequence[str]) -> Citus:
    ((version, has_timeout, distributed),) = await (await connection.execute(_CITUS)).fetchall()
    async with connection.transaction():
        await connection.execute("SET LOCAL citus.node_connection_timeout = '3s'")
        sent = time.time()
        cursor = await connection.execute(_WORKERS, [_ON_WORKER.format(facts_query())])
        rows, received = await cursor.fetchall(), time.time()
    workers = []
    for address, success, result, has_metadata in rows:
        if not success:
            workers.append(Worker(address, result.partition("\n")[0]))
            continue
        wal_level, isolation, *facts = json.loads(result).values()
        checkup = Checkup(Facts(*facts), sent, received, 0, "", 1)
        workers.append(Worker(address, "", checkup, wal_level, isolation, has_metadata))
    return Citus(version, has_timeout, workers, [it for it in schemas if it not in distributed])
