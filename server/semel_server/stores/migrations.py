"""A store's numbered SQL files, such as `migrations/0001_records.sql`."""

from importlib.resources import files

from semel_server.core.errors import ConfigError

# Version 0.2 has this migration, but refuses a store that records it under its own number.
MARKS = 2


def pending(package: str, applied: int) -> list[tuple[int, str]]:
    """The number and SQL of each migration in a store's package that comes after `applied`."""
    scripts = sorted(
        (int(script.name.partition("_")[0]), script.read_text("utf-8"))
        for script in (files(package) / "migrations").iterdir()
    )
    require_known(applied, scripts[-1][0])
    return [(number, sql) for number, sql in scripts if number > applied]


def require_known(applied: int, latest: int) -> None:
    if applied > latest:
        raise ConfigError(
            f"store: its schema is at version {applied}, but this release of Semel knows only"
            f" {latest}; upgrade Semel"
        )
