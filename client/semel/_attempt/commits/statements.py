"""What a piece of SQL does to its transaction, judged from its text."""

import re
import weakref
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from semel._transport.sync_async import BLOCKING, Driver, finish


class Step(NamedTuple):
    """One statement that matters. A plain read is none. A "call" may or may not have written."""

    kind: Literal["write", "call", "savepoint", "release", "rollback to", "rollback", "commit"]
    savepoint: str = ""


WRITE = Step("write")
CALL = Step("call")
COMMIT = Step("commit")
ROLLBACK = Step("rollback")

_LONGEST_CACHED = 8192
_NOT_CODE = re.compile(
    r"""--[^\n]*|/\*.*?\*/|'[^']*'|\$(\w*)\$.*?\$\1\$|"(?P<name>[^"]*)"|`(?P<mysql_name>[^`]*)`""",
    re.DOTALL,
)
_WORD = re.compile(r"\w+")
_CHANGE = re.compile(r"\b(?:into|delete\s+from|(?<!for\s)(?<!key\s)update)\b")
_DEFINES_BODY = re.compile(r"\A\s*create\b[^;]*\bbegin\b")
_FUNCTION = re.compile(r"\b(\w+)\s*\(")
_QUERIES = frozenset({"select", "with", "values", "table", "explain", "declare"})
_HARMLESS = frozenset(
    """begin start set reset show use pragma describe desc lock unlock fetch move close listen
    unlisten prepare deallocate discard xa""".split()  # noqa: SIM905
)
# What commonly stands before a bracket in a read. Any other name costs a question to Postgres.
_NOT_WRITERS = frozenset(
    """select from join on using where and or not in exists any all as by over filter having when
    then else union values distinct cast array row count sum min max avg coalesce nullif greatest
    least lower upper length now extract date_trunc nextval txid_current txid_status
    date_part to_char to_date to_timestamp timezone date round floor ceil trunc concat substring
    trim replace unnest array_agg string_agg json_agg jsonb_agg json_build_object jsonb_build_object
    row_number rank numeric varchar decimal lateral is like ilike between case set_config
    current_setting pg_advisory_xact_lock pg_try_advisory_xact_lock""".split()  # noqa: SIM905
)
# Only a transaction that has written, or locked a row, has an id. The locks tell those two apart,
# and cost far more to read.
_HAS_ID = "SELECT txid_current_if_assigned() IS NOT NULL"
_HAS_WRITE_LOCKS = """SELECT EXISTS (
    SELECT FROM pg_locks LEFT JOIN pg_class ON pg_class.oid = relation
    WHERE pid = pg_backend_pid() AND locktype = 'relation' AND relkind IS DISTINCT FROM 'S'
    AND mode NOT IN ('AccessShareLock', 'RowShareLock'))"""
_answered: "weakref.WeakSet[Any]" = weakref.WeakSet()


def steps_of(sql: str) -> tuple[Step, ...]:
    return _cached_steps(sql) if len(sql) <= _LONGEST_CACHED else _steps(sql)


def _steps(sql: str) -> tuple[Step, ...]:
    if sql in (_HAS_ID, _HAS_WRITE_LOCKS):
        return ()
    if sql[:6].lower() in ("insert", "update", "delete") and ";" not in sql:
        return (WRITE,)
    code = _NOT_CODE.sub(_placeholder, sql).lower()
    if _DEFINES_BODY.search(code):  # The END or COMMIT of a trigger or routine ends nothing.
        return (WRITE,)
    return tuple(filter(None, map(_step, code.split(";"))))


_cached_steps = lru_cache(maxsize=512)(_steps)


def _placeholder(match: re.Match[str]) -> str:
    """A quoted name becomes one word that is no keyword. Comments and strings go."""
    name = match["name"] or match["mysql_name"]
    return " _" + "_".join(_WORD.findall(name)) if name else " "


def _step(statement: str) -> Step | None:
    words = _WORD.findall(statement)
    if not words or words[0] in _HARMLESS:
        return None
    statement = " ".join(statement.split())
    verb, name = words[0], words[-1].lstrip("_")
    if verb in _QUERIES:
        if _CHANGE.search(statement):
            return WRITE
        return None if _NOT_WRITERS.issuperset(_FUNCTION.findall(statement)) else CALL
    if verb == "savepoint":
        return Step("savepoint", name)
    if verb == "release":
        return Step("release", name)
    if verb in ("rollback", "abort"):
        return Step("rollback to", name) if "to" in words else ROLLBACK
    if verb in ("commit", "end"):
        return COMMIT
    return None if verb == "copy" and "stdout" in words else WRITE


async def postgres_has_writes(driver: Driver, cursor: Any, connection: object) -> bool:
    """Asks whether the open transaction has written, after a call to a function that might have.

    Until a connection has answered once, a savepoint keeps the transaction usable on a database
    that only speaks Postgres's protocol.
    """

    async def ask(question: str) -> bool:
        await driver.invoke(cursor.execute, question)
        row = await driver.invoke(cursor.fetchone)
        return bool(next(iter(row.values() if isinstance(row, dict) else row)))

    if connection in _answered:
        return await ask(_HAS_ID) and await ask(_HAS_WRITE_LOCKS)
    await driver.invoke(cursor.execute, "SAVEPOINT semel_probe")
    try:
        wrote = await ask(_HAS_ID) & await ask(_HAS_WRITE_LOCKS)
        with suppress(TypeError):  # Not every driver's connection has weak references.
            _answered.add(connection)
    except Exception:
        await driver.invoke(cursor.execute, "ROLLBACK TO SAVEPOINT semel_probe")
        wrote = True
    await driver.invoke(cursor.execute, "RELEASE SAVEPOINT semel_probe")
    return wrote


def connection_has_writes(dbapi_connection: Any, driver_connection: object) -> bool:
    with closing(dbapi_connection.cursor()) as probe:
        return finish(postgres_has_writes(BLOCKING, probe, driver_connection))
