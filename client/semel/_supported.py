"""The versions of other libraries that Semel works with. docs/reference/versions.md shows them."""

import re
from importlib import import_module
from typing import NamedTuple


class Range(NamedTuple):
    """A library's supported versions: from `oldest`, up to but not including `below`."""

    module: str
    oldest: str
    below: str


RANGES = {
    "celery": Range("celery", "5.3", "6"),
    "django": Range("django", "4.2", "7"),
    "drf": Range("rest_framework", "3.14", "4"),
    # Before 0.106, the stack that exits `yield` dependencies has another name.
    "fastapi": Range("fastapi", "0.106", "1"),
    # From 0.106 to 0.117, those dependencies exit before the response is sent.
    "fastapi decorator": Range("fastapi", "0.118", "1"),
    "httpx": Range("httpx", "0.27", "1"),
    "psycopg": Range("psycopg", "3.1", "4"),
    "sqlalchemy": Range("sqlalchemy", "1.4", "3"),
    "sqlalchemy receipts": Range("sqlalchemy", "2.0", "3"),
    "starlette": Range("starlette", "0.27", "2"),
}


def require(use: str) -> None:
    """Raises ImportError if the installed library is outside the range for this use."""
    module, oldest, below = RANGES[use]
    version = import_module(module).__version__
    if not _numbers(oldest) <= _numbers(version) < _numbers(below):
        raise ImportError(
            f"Semel's support for {use} needs {module} {oldest} or later, and below {below}. "
            f"This is {module} {version}"
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
