"""A store's numbered SQL files, such as `migrations/0001_records.sql`.

A server refuses a store with a migration that it does not know. A change that older servers can
ignore is therefore an addition, in a folder and a series of its own, and they go on starting.
"""

from importlib.resources import files

from semel_server.core.errors import ConfigError


def pending(package: str, applied: int) -> list[tuple[int, str]]:
    """The number and SQL of each migration in a store's package that comes after `applied`."""
    scripts = _scripts(package, "migrations")
    require_known(applied, scripts[-1][0])
    return [(number, sql) for number, sql in scripts if number > applied]


def additions(package: str) -> list[tuple[int, str]]:
    """The number and SQL of every addition in a store's package. They follow the migrations."""
    return _scripts(package, "additions")


def require_known(applied: int, latest: int) -> None:
    if applied > latest:
        raise ConfigError(
            f"store: its schema is at version {applied}, but this release of Semel knows only"
            f" {latest}; upgrade Semel"
        )


def _scripts(package: str, folder: str) -> list[tuple[int, str]]:
    return sorted(
        (int(script.name.partition("_")[0]), script.read_text("utf-8"))
        for script in (files(package) / folder).iterdir()
    )
