"""Keeps a success from being recorded while the work's database writes are uncommitted.

Django, SQLAlchemy and psycopg are each watched from the first attempt that finds them imported.
A statement belongs to the attempts that are active in the context that runs it, so it does not
matter how the work got its connection.

Their own commit hooks would not do. Django drops its hooks when an earlier one raises, and runs
them after a COMMIT that Postgres turned into a rollback. A SQLAlchemy connection and psycopg
have none. So the methods that commit are wrapped, and only ever observed.
"""

import sys
import threading
from importlib import import_module

from semel._supported import require
from semel.errors import SemelError

_LIBRARIES = {"django.db": "django", "sqlalchemy": "sqlalchemy", "psycopg": "psycopg"}
_watched: set[str] = set()
_unsupported: dict[str, Exception] = {}
_installing = threading.RLock()


def watch_libraries() -> None:
    """Starts to watch the database libraries that the program has imported.

    Raises SemelError, every time, for one that lacks something that its watcher needs.
    """
    for module, name in _LIBRARIES.items():
        if name not in _watched and sys.modules.get(module):
            _watch(name)


def _watch(name: str) -> None:
    try:
        watcher = import_module(f"{__name__}.{name}")
        with _installing:
            if name not in _watched and name not in _unsupported:
                require(name)
                watcher.install()
                _watched.add(name)
    except Exception as error:
        _unsupported[name] = error
    if cause := _unsupported.get(name):
        version = getattr(sys.modules.get(name), "__version__", "of this version")
        raise SemelError(
            f"Semel cannot tell when {name} {version} commits ({cause}), so it could record work "
            f"that is then rolled back. Upgrade Semel, or use a version of {name} that it supports"
        ) from cause
