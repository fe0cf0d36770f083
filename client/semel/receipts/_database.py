"""The `Database` interface that receipts use, and the choice of adapter for a handle."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cache
from importlib import import_module, resources
from typing import Annotated, Any, get_origin

from semel._attempt.commits.handles import unwrapped
from semel._transport.sync_async import Driver
from semel.errors import ReceiptError

Row = Sequence[Any]
Parameters = Mapping[str, Any]

MANY = 500
"""How many parameters `%(ids)s` stands for in a statement: `id0`, `id1` and so on."""

_LIBRARIES = ("psycopg", "sqlalchemy", "django")
_DIALECTS = {"postgresql": "postgresql", "mysql": "mysql", "mariadb": "mysql", "sqlite": "sqlite"}
# Only MySQL needs a statement of its own to see past its snapshot.
_SAME_AS = {"read_latest": "read"}


def dialect_named(name: str) -> str:
    if name not in _DIALECTS:
        raise ReceiptError(f"receipts need {', '.join(_DIALECTS)}, not {name!r}")
    return _DIALECTS[name]


@cache
def sql(dialect: str, name: str) -> str:
    """The dialect's own statement of that name, or else the one that all share."""
    folder = resources.files("semel.receipts") / "sql"
    own = folder / dialect / f"{name}.sql"
    path = own if own.is_file() else folder / f"{_SAME_AS.get(name, name)}.sql"
    ids = ", ".join(f"%(id{place})s" for place in range(MANY))
    return path.read_text().strip().replace("%(ids)s", ids)


def changed(count: int) -> list[Row]:
    """The rows that `Database.query` returns for a statement that has only a row count."""
    return [(count,)] if count > 0 else []


class Database(ABC):
    """Runs receipts' SQL on one connection or session.

    On a blocking one, these coroutines never suspend.
    """

    library: str
    suspends: bool
    dialect: str
    handle: Any
    """The connection or session that holds the transaction, without any proxy."""

    @abstractmethod
    def check(self) -> None:
        """Raises ReceiptError if the handle is in a state that receipts do not support."""

    @abstractmethod
    def transaction(self) -> AbstractAsyncContextManager[None]:
        """Undoes the block if it raises. Otherwise commits, unless the caller's block is open."""

    @abstractmethod
    async def query(self, name: str, parameters: Parameters) -> Sequence[Row]:
        """Runs a named statement. Returns its rows, or what `changed` makes of its row count."""

    async def first(self, name: str, parameters: Parameters) -> Row | None:
        return next(iter(await self.query(name, parameters)), None)

    def asks_for_rollback(self, error: BaseException) -> bool:
        """Whether `error` asks the library to undo a block. An outer block would swallow it."""
        return False

    @property
    def enclosed(self) -> bool:
        """Whether a transaction that the caller controls is open, so nothing is committed yet."""
        return False


def _library(handle: object) -> str | None:
    return _library_of(type(unwrapped(handle)))


def _library_of(kind: type) -> str | None:
    for base in kind.__mro__:
        if (library := base.__module__.partition(".")[0]) in _LIBRARIES:
            return library
    return None


def check_supported(annotation: Any) -> None:
    """Raises ImportError at start, if a parameter's type shows a library that is too old."""
    kind = annotation.__origin__ if get_origin(annotation) is Annotated else annotation
    if isinstance(kind, type) and (library := _library_of(kind)):
        import_module(f"semel.receipts._{library}")


def is_handle(candidate: object) -> bool:
    return _library(candidate) is not None


def database_for(handle: object, driver: Driver | None = None) -> Database:
    """Returns the `Database` for a connection or session.

    If `driver` is given, the handle must be of its kind, blocking or async.
    """
    library = _library(handle)
    if library is None:
        raise not_a_handle(handle)
    database: Database = import_module(f"semel.receipts._{library}").adapt(unwrapped(handle))
    if driver is not None and database.suspends != driver.suspends:
        need = "async" if database.suspends else "blocking"
        raise ReceiptError(f"a receipt on a {type(handle).__name__} needs {need} code")
    return database


def not_a_handle(handle: object) -> ReceiptError:
    return ReceiptError(
        "a receipt needs a psycopg connection, a SQLAlchemy session or connection, or a Django "
        f"connection, not {type(handle).__name__}"
    )
