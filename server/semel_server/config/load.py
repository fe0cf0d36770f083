"""Gathers settings from flags, then SEMEL_* variables, then the TOML file."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from semel_server.config.model import CallerConfig, Config, NamespaceConfig, RegionConfig
from semel_server.core.errors import ConfigError

_TABLES: dict[str | int, type[BaseModel]] = {
    "namespaces": NamespaceConfig,
    "regions": RegionConfig,
    "callers": CallerConfig,
}
_SETTINGS = [*(name for name in Config.model_fields if name not in _TABLES), "config"]
# The client's variables, and those that Kubernetes sets for a Service whose name starts "semel".
_NOT_THE_SERVERS = re.compile(r"address|namespace|token|tls|tls_ca|(.*_)?(port|service)(_.*)?")
# Ignoring one of these would leave a default in force that the operator meant to change.
_FILE_ONLY = {*_TABLES, "lease", "retention", "tombstone", "on_unknown"}


def load(flags: Mapping[str, object], environ: Mapping[str, str]) -> Config:
    """The settings, or ConfigError naming the first mistake. A flag that is None is unset."""
    given: dict[str, object] = {**_variables(environ)}
    given |= {name: value for name, value in flags.items() if value is not None}
    path = given.pop("config", None)
    if path == "":  # as from an unset shell variable; without its file a server has no callers
        raise ConfigError("config: the file's name is empty")
    try:
        return Config.model_validate((_file(Path(str(path))) if path else {}) | given)
    except ValidationError as error:
        # A misspelt setting also shows as a missing one, and the spelling is the cause.
        first = min(error.errors(), key=lambda mistake: mistake["type"] != "extra_forbidden")
        raise ConfigError(_explain(first)) from None


def _variables(environ: Mapping[str, str]) -> dict[str, str]:
    found = {}
    for variable, value in environ.items():
        name = variable.removeprefix("SEMEL_").lower()
        if not variable.startswith("SEMEL_") or _NOT_THE_SERVERS.fullmatch(name):
            continue
        if name in _FILE_ONLY:
            raise ConfigError(f"{variable}: this can be set only in the --config file")
        if name not in _SETTINGS:
            if meant := _closest(name, _SETTINGS):
                raise ConfigError(
                    f"{variable}: unknown setting; did you mean SEMEL_{meant.upper()}?"
                )
        # An empty store is more likely a missing secret than a wish for a fresh SQLite file.
        # So are empty keys, which would leave records unsealed.
        elif value.strip() or name in ("store", "encryption_keys"):
            found[name] = value.strip()
    return found


def _file(path: Path) -> dict[str, object]:
    try:
        text = path.read_text("utf-8-sig")
        # More likely a failed write than a wish to drop every namespace and caller.
        if not text.strip():
            raise ConfigError(f"config: {path} is empty")
        return tomllib.loads(text)
    except OSError as error:
        raise ConfigError(f"config: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"config: {path} is not UTF-8, which TOML requires") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"config: {path} is not valid TOML: {error}") from None


def _explain(mistake: ErrorDetails) -> str:
    location = [part for part in mistake["loc"] if part != "[key]"]
    problem = mistake["msg"].removeprefix("Value error, ")
    if mistake["type"] == "extra_forbidden":
        section = _TABLES[location[0]] if len(location) > 1 else Config
        problem = _unknown(str(location[-1]), section)
    elif mistake["type"] in ("model_type", "dict_type"):
        problem = f"must be a table, as in [{location[0]}.NAME]"
    elif mistake["type"] == "missing":
        problem = "must be set"
    return f"{'.'.join(map(str, location))}: {problem}" if location else problem


def _unknown(name: str, section: type[BaseModel]) -> str:
    if name in Config.model_fields and name not in _TABLES:
        return "belongs at the top of the file, above the first [table]"
    for table, model in _TABLES.items():
        if name in model.model_fields:
            return f"belongs under [{table}.NAME]"
    meant = _closest(name, section.model_fields)
    return f"unknown setting; did you mean {meant}?" if meant else "unknown setting"


def _closest(name: str, names: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), list(names), 1, 0.7)), None)
