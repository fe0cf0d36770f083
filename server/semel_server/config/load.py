"""Gathers settings from flags, then SEMEL_* variables, then the TOML file."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from semel_server.config.model import Config
from semel_server.core.errors import ConfigError

M = TypeVar("M", bound=BaseModel)

# The client's variables, and those that Kubernetes sets for a Service whose name starts "semel".
_NOT_THE_SERVERS = re.compile(
    r"address|namespace|token|tls(_ca|_cert|_key)?|(.*_)?(port|service)(_.*)?"
)
# Ignoring one of these would leave a default in force that the operator meant to change.
_FILE_ONLY = {"lease", "retention", "tombstone", "on_unknown"}


def load(flags: Mapping[str, object], environ: Mapping[str, str]) -> Config:
    """The server's settings."""
    return load_as(Config, flags, environ)


def load_as(model: type[M], flags: Mapping[str, object], environ: Mapping[str, str]) -> M:
    """The settings, or ConfigError naming the first mistake. A flag that is None is unset."""
    given: dict[str, object] = {**_variables(model, environ)}
    given |= {name: value for name, value in flags.items() if value is not None}
    path = given.pop("config", None)
    if path == "":  # as from an unset shell variable; without its file a server has no callers
        raise ConfigError("config: the file's name is empty")
    try:
        return model.model_validate((_file(Path(str(path))) if path else {}) | given)
    except ValidationError as error:
        # A misspelt setting also shows as a missing one, and the spelling is the cause.
        first = min(error.errors(), key=lambda mistake: mistake["type"] != "extra_forbidden")
        raise ConfigError(_explain(model, first)) from None


def token_digests_in(path: Path) -> set[str]:
    """Every token digest that a TOML file has, wherever it stands, so that a typo hides none."""
    return set(re.findall("[0-9a-f]{64}", str(_file(path)).lower()))


def _tables(model: type[BaseModel]) -> dict[str | int, type[BaseModel]]:
    """The fields that are written as [table.NAME], each with the model of one entry."""
    return {
        name: kind
        for name, field in model.model_fields.items()
        for kind in get_args(field.annotation)
        if isinstance(kind, type) and issubclass(kind, BaseModel)
    }


def _variables(model: type[BaseModel], environ: Mapping[str, str]) -> dict[str, str]:
    tables = _tables(model)
    settings = [*(name for name in model.model_fields if name not in tables), "config"]
    found = {}
    for variable, value in environ.items():
        name = variable.removeprefix("SEMEL_").lower()
        if not variable.startswith("SEMEL_"):
            continue
        if name not in settings:
            if _NOT_THE_SERVERS.fullmatch(name):
                continue
            if name in tables or name in _FILE_ONLY:
                raise ConfigError(f"{variable}: this can be set only in the --config file")
            if meant := _closest(name, settings):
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


def _explain(model: type[BaseModel], mistake: ErrorDetails) -> str:
    location = [part for part in mistake["loc"] if part != "[key]"]
    problem = mistake["msg"].removeprefix("Value error, ")
    if mistake["type"] == "extra_forbidden":
        section = _tables(model)[location[0]] if len(location) > 1 else model
        problem = _unknown(model, str(location[-1]), section)
    elif mistake["type"] in ("model_type", "dict_type") and location[0] in _tables(model):
        problem = f"must be a table, as in [{location[0]}.NAME]"
    elif mistake["type"] == "missing":
        problem = "must be set"
    return f"{'.'.join(map(str, location))}: {problem}" if location else problem


def _unknown(model: type[BaseModel], name: str, section: type[BaseModel]) -> str:
    if name in model.model_fields and name not in _tables(model):
        return "belongs at the top of the file, above the first [table]"
    for table, entry in _tables(model).items():
        if name in entry.model_fields:
            return f"belongs under [{table}.NAME]"
    meant = _closest(name, section.model_fields)
    return f"unknown setting; did you mean {meant}?" if meant else "unknown setting"


def _closest(name: str, names: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), list(names), 1, 0.7)), None)
