"""What receipts need from a database library, and which library a handle belongs to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cache
from importlib import import_module, resources
from typing import Any

from semel._transport.sync_async import Driver
from semel.errors import ReceiptError

Row = Sequence[Any]
Parameters = Mapping[str, Any]

_ADAPTERS = {
    "psycopg": "semel.receipts._psycopg",
    "sqlalchemy": "semel.receipts._sqlalchemy",
    "django": "semel.receipts._django",
}


@cache
def sql(name: str) -> str:
    return (resources.files("semel.receipts") / "sql" / f"{name}.sql").read_text().strip()


class Database(ABC):
    """One caller's connection or session. A blocking one never suspends in these coroutines."""

    suspends: bool
    handle: object
    """What holds the transaction, behind any proxy."""

    @abstractmethod
    def check(self) -> None:
        """Raises ReceiptError if a commit on this handle could not be observed."""

    @abstractmethod
    def transaction(self) -> AbstractAsyncContextManager[None]:
        """Undoes the block if it raises. Otherwise commits, unless the caller's block is open."""

    @abstractmethod
    def savepoint(self) -> AbstractAsyncContextManager[object]:
        """Undoes the block if it raises. For use inside `transaction`."""

    @abstractmethod
    async def query(self, name: str, parameters: Parameters) -> Row | None:
        """Runs a named statement and returns its first row."""

    @property
    def enclosed(self) -> bool:
        """A transaction that the caller controls is open, so nothing is committed yet."""
        return False

    def after_commit(self, name: str, parameters: Parameters, then: Callable[[Row], None]) -> None:
        """Once the caller's transaction ends, hands `then` the row if it is visible to all."""
        raise AssertionError("only an enclosed handle has a commit to wait for")


def _library(handle: object) -> str | None:
    for kind in type(handle).__mro__:
        if (library := kind.__module__.partition(".")[0]) in _ADAPTERS:
            return library
    return None


def is_handle(candidate: object) -> bool:
    return _library(candidate) is not None


def database_for(handle: object, driver: Driver) -> Database:
    library = _library(handle)
    if library is None:
        raise not_a_handle(handle)
    database: Database = import_module(_ADAPTERS[library]).adapt(handle)
    if database.suspends != driver.suspends:
        need = "async" if database.suspends else "blocking"
        raise ReceiptError(f"a receipt on a {type(handle).__name__} needs {need} code")
    return database


def not_a_handle(handle: object) -> ReceiptError:
    return ReceiptError(
        "a receipt needs a psycopg connection, a SQLAlchemy session or connection, or a Django "
        f"connection, not {type(handle).__name__}"
    )
