"""Watches SQLAlchemy's connections, and its sessions' changes that are not yet flushed.

The async classes wrap these blocking ones, so they are covered too.
"""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Callable, Collection
from functools import partial, wraps
from typing import Any

from sqlalchemy import event, orm
from sqlalchemy.engine import Connection, Engine, RootTransaction
from sqlalchemy.engine.default import DefaultExecutionContext

from semel._attempt.commits import transactions
from semel._attempt.commits.handles import attributes_of
from semel._attempt.commits.statements import steps_of
from semel._attempt.commits.transactions import End, open_transactions
from semel._attempt.commits.writes import Writes, writes_of
from semel._attempt.current import running
from semel._transport.session import is_redirected

Changes = dict[int, tuple[Any, dict[str, Any]]]
"""Each object that a session has yet to send, by its id, with its attributes."""

# The sessions that each thread or task has begun. Its work can change an object that was loaded
# earlier, and no event tells of that.
_begun: weakref.WeakKeyDictionary[Any, weakref.WeakSet[orm.Session]] = weakref.WeakKeyDictionary()
_last_flush: weakref.WeakKeyDictionary[orm.Session, int] = weakref.WeakKeyDictionary()


def install() -> None:
    # Engine events are avoided: one listener makes every statement in the process dispatch all.
    _before(DefaultExecutionContext, "_setup_result_proxy", _executed)
    _before(Connection, "_rollback_impl", _rolled_back)
    _before(Connection, "_rollback_twophase_impl", _rolled_back)
    event.listen(Engine, "handle_error", _failed)
    commit = RootTransaction.commit

    @wraps(commit)
    def watched_commit(transaction: RootTransaction) -> None:
        end: End = "failed commit"
        try:
            commit(transaction)
            end = "commit"
        finally:
            transactions.ended(transaction.connection, end)

    RootTransaction.commit = watched_commit  # type: ignore[assignment, method-assign]
    event.listen(orm.Session, "after_transaction_create", _began)
    event.listen(orm.Session, "before_attach", _used)
    # `do_orm_execute` is avoided: in 2.0, any listener on it breaks `yield_per` with selectin.
    for name in ("execute", "scalar", "scalars", "get", "merge", "delete"):
        _before(orm.Session, name, _used)
    event.listen(orm.Session, "before_flush", _flushing)
    event.listen(orm.Session, "after_flush", _flushed)
    event.listen(orm.Session, "after_commit", _session_committed)
    event.listen(orm.Session, "after_transaction_end", _session_ended)
    event.listen(orm.Session, "after_rollback", _rolled_back)
    _before(orm.SessionTransaction, "__exit__", _leaving_block)
    transactions.on_start.append(_watch_sessions)


def _before(kind: type, name: str, observe: Callable[..., None]) -> None:
    """Wraps a method to call `observe` first, while any work or watched transaction is open."""
    method = getattr(kind, name)

    @wraps(method)
    def watched(owner: object, /, *args: Any, **kwargs: Any) -> Any:
        if open_transactions or running() is not None:
            observe(owner, *args)
        return method(owner, *args, **kwargs)

    setattr(kind, name, watched)


def autocommits(connection: Connection) -> bool:
    """Whether the driver commits each statement, whatever SQLAlchemy believes."""
    driver: Any = connection.connection.dbapi_connection
    if connection.dialect.name in ("mysql", "mariadb"):
        driver = connection.connection.driver_connection
    if hasattr(driver, "get_autocommit"):  # MySQL's drivers, whose `autocommit` is a method.
        return bool(driver.get_autocommit())
    return getattr(driver, "autocommit", False) is True


def _in_transaction(connection: Connection) -> bool:
    if not connection.in_transaction():
        return False
    if connection.dialect.name == "sqlite":
        return bool(getattr(connection.connection.driver_connection, "in_transaction", True))
    return not autocommits(connection)


def _executed(context: Any) -> None:
    if transactions.watching(context.root_connection):
        _read_statement(context.root_connection, context)


@transactions.observer
def _read_statement(connection: Connection, context: Any) -> None:
    database = connection.dialect.name
    rows = transactions.changed_rows(context.cursor, database, context.executemany)
    if (steps := steps_of(context.statement, rows)) or id(connection) in open_transactions:
        transactions.executed(connection, database, steps, _in_transaction(connection))


def _failed(context: Any) -> None:
    connection = context.connection
    if context.execution_context is not None and id(connection) in open_transactions:
        driver = None if connection.invalidated else connection.connection.driver_connection
        transactions.failed(connection, connection.dialect.name, context.original_exception, driver)


def _rolled_back(owner: Connection | orm.Session, *_: object) -> None:
    transactions.ended(owner, "rollback")


def _leaving_block(block: orm.SessionTransaction, error_type: object, *_: object) -> None:
    if error_type is None:
        for writes in writes_of(running()):
            _note_failed_flush(block.session, writes)


def _flushing(session: orm.Session, *_: object) -> None:
    _last_flush[session] = next(transactions.clock)


def _note_failed_flush(session: orm.Session, writes: Writes) -> None:
    """Marks the writes as undone if the work went on after a failed flush.

    A failed flush rolls back, and work that does not then call `rollback()` has not noticed.
    """
    writes.undone |= not session.is_active and writes.last_rollback > _last_flush.get(session, 0)


def _caller() -> object:
    """The task that is running, or else the thread."""
    loop = asyncio._get_running_loop()
    return (loop and asyncio.current_task(loop)) or threading.current_thread()


@transactions.observer
def _began(session: orm.Session, transaction: orm.SessionTransaction) -> None:
    if transaction.parent is None:
        if (sessions := _begun.get(caller := _caller())) is None:
            sessions = _begun[caller] = weakref.WeakSet()
        sessions.add(session)
        for writes in writes_of(running()):
            _watch(session, writes, {})


def _watch_sessions(arguments: Collection[object]) -> None:
    """As work starts, watches the sessions that its thread, task or arguments already have."""
    if _begun and (sessions := _begun.get(_caller())):
        for session in list(sessions):
            if session.in_transaction():
                _used(session)
    for argument in arguments:
        if not (attributes := attributes_of(argument)):
            continue
        state = attributes.get("_sa_instance_state")
        session = state.session if state else attributes.get("sync_session", argument)
        if issubclass(type(session), orm.Session):  # isinstance would wake a lazy proxy.
            _used(session)


@transactions.observer
def _used(session: orm.Session, *_: object) -> None:
    for writes in writes_of(running()):
        if id(session) not in writes.unflushed:
            _watch(session, writes, _changes(session))


def _watch(session: orm.Session, writes: Writes, before: Changes) -> None:
    writes.unflushed[id(session)] = partial(_note_unflushed, weakref.ref(session), writes, before)


def _changes(session: orm.Session) -> Changes:
    changed = [*session.new, *filter(session.is_modified, session.dirty)]
    changes = {id(entity): (entity, dict(vars(entity))) for entity in changed}
    return changes | {id(entity): (entity, {}) for entity in session.deleted}


def _note_unflushed(held: weakref.ref[orm.Session], writes: Writes, before: Changes) -> None:
    """As the work ends, counts the changes that it left unflushed in a session as writes."""
    if (session := held()) is None:
        return
    _note_failed_flush(session, writes)
    for identity, (entity, now) in _changes(session).items():
        then = before[identity][1] if identity in before else None
        if then is None or then.keys() != now.keys() or any(then[n] is not now[n] for n in now):
            transactions.wrote(session, [writes])
            open_transactions[id(session)].mappers |= {orm.object_mapper(entity)}


@transactions.observer
def _flushed(session: orm.Session, context: object) -> None:
    """After a flush, moves a session's pending writes to its connections' transactions."""
    if unflushed := open_transactions.get(id(session)):
        for mapper in unflushed.mappers:
            connection = session.connection(bind_arguments={"mapper": mapper})
            if _in_transaction(connection):
                transactions.wrote(connection, list(unflushed.spans))
            else:
                unflushed.mappers = frozenset()  # So the statements' own commit counts.
        unflushed.ended("commit")


@transactions.observer
def _session_committed(session: orm.Session) -> None:
    transactions.ended(session, "commit")
    # Test suites bind a session to a connection whose transaction they always roll back.
    bind = session.bind
    if is_redirected() and isinstance(bind, Connection) and not session.in_nested_transaction():
        transactions.ended(bind, "commit")
        transactions.ended(getattr(bind.connection.driver_connection, "pgconn", None), "commit")


@transactions.observer
def _session_ended(session: orm.Session, transaction: orm.SessionTransaction) -> None:
    if transaction.nested or transaction.parent is None:
        transactions.ended(session, "rollback")
