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

from semel.errors import SemelError

_unwatched = {
    "django.db": "semel._attempt.commits.django",
    "sqlalchemy": "semel._attempt.commits.sqlalchemy",
    "psycopg": "semel._attempt.commits.psycopg",
}
_unsupported: dict[str, Exception] = {}
_installing = threading.RLock()


def watch_libraries() -> None:
    """Starts to watch the database libraries that the program has imported.

    Raises SemelError, every time, for one that lacks something that its watcher needs.
    """
    for library in _unwatched:
        if sys.modules.get(library):
            _watch(library)


def _watch(library: str) -> None:
    global _unwatched
    try:
        if library not in _unsupported and (watcher := _unwatched.get(library)):
            module = import_module(watcher)
            with _installing:
                if library in _unwatched:
                    module.install()
                    _unwatched = {name: m for name, m in _unwatched.items() if name != library}
    except Exception as error:
        _unsupported[library] = error
    if cause := _unsupported.get(library):
        name = library.partition(".")[0]
        version = getattr(sys.modules.get(name), "__version__", "of this version")
        raise SemelError(
            f"Semel cannot tell when {name} {version} commits ({cause}), so it could record work "
            f"that is then rolled back. Upgrade Semel, or use a version of {name} that it supports"
        ) from cause
