"""Classifies SQL by its text: whether it writes, and how it controls its transaction."""

import re
from functools import lru_cache
from importlib import resources
from typing import Literal, NamedTuple

from semel.errors import ReceiptError


class SqlStep(NamedTuple):
    """The effect of one statement on its transaction. A plain read has no step.

    A "change" wrote unless it changed no rows. A "call" runs a function that may write.
    """

    kind: Literal[
        "change", "call", "write", "savepoint", "release", "rollback to", "rollback", "commit"
    ]
    savepoint: str = ""


CHANGE, CALL, WRITE, COMMIT = (
    SqlStep("change"),
    SqlStep("call"),
    SqlStep("write"),
    SqlStep("commit"),
)

_LONGEST_CACHED = 8192
_NOT_CODE = re.compile(
    r"""--[^\n]*|/\*.*?\*/|'[^']*'|\$(\w*)\$.*?\$\1\$|"(?P<name>[^"]*)"|`(?P<mysql_name>[^`]*)`""",
    re.DOTALL,
)
_WORD = re.compile(r"\w+")
_CHANGES_INSIDE = re.compile(r"\b(?:into|delete from|(?<!for )(?<!key )update)\b")
_DEFINES_BODY = re.compile(r"\A\s*create\b[^;]*\bbegin\b")
# The table of receipts is made only while it is missing, so before any work has a receipt.
_COMMITS_IN_MYSQL = re.compile(
    r"""(?:\s|/\*.*?\*/|--[^\n]*)*+ (?P<verb>
        (?:create|drop) (?!\s+(?:or\s+replace\s+)?temporary | [\w\s]*\bsemel_receipts\ \()
        | alter | rename | truncate | grant | revoke | lock | start | begin (?!\s+not)
    )\b""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
# A table, an alias or a common table expression, with the list of its columns.
_COLUMNS = re.compile(r"\b(?:into|as) \w+(?: ?\. ?\w+)? ?\(|\b\w+ ?\([\w, ]*\) as ?\( ?(?=select)")
_FUNCTION = re.compile(r"(\. ?)?\b(\w+) ?\(")
_CHANGES = ("insert", "update", "delete", "merge", "replace")
_QUERIES = ("select", "with", "values", "table", "explain", "declare")
_HARMLESS = frozenset(
    """begin start set reset show use pragma describe desc lock unlock fetch move close listen
    unlisten prepare deallocate discard xa""".split()  # noqa: SIM905
)
_NOT_WRITERS = frozenset(
    re.sub("#.*", "", (resources.files(__package__) / "not_writers.txt").read_text()).split()
)


def steps_of(sql: str, rows: int = -1) -> tuple[SqlStep, ...]:
    """Returns the steps of the statements in `sql`.

    `rows` is how many rows the SQL changed, or -1 if the driver cannot say.
    """
    if rows and sql[:6].lower() in _CHANGES and ";" not in sql:
        return (WRITE,)
    steps = _cached_steps(sql) if len(sql) <= _LONGEST_CACHED else _steps(sql)
    return () if rows == 0 and steps == (CHANGE,) else steps


def refuse_commit(sql: object, database: str) -> None:
    """Raises if `sql` would commit. Called before each statement that awaits a receipt."""
    if not isinstance(sql, str):
        return
    if COMMIT in steps_of(sql):
        raise ReceiptError(
            "a COMMIT that is sent as SQL would commit the work without its receipt. Leave it out, "
            "or in a route commit through the database library"
        )
    if database == "mysql" and (found := _COMMITS_IN_MYSQL.match(sql)):
        raise ReceiptError(
            f"MySQL commits before {found['verb'].upper()}, which would commit the work without "
            "its receipt. Run that statement outside the work"
        )


def _steps(sql: str) -> tuple[SqlStep, ...]:
    code = _NOT_CODE.sub(_placeholder, sql).lower().replace("pg_catalog.", " ")
    if _DEFINES_BODY.search(code):  # The END or COMMIT of a trigger or routine ends nothing.
        return (WRITE,)
    statements = [" ".join(text.split()) for text in code.split(";") if text.strip()]
    steps = filter(None, map(_step, statements))
    # A driver counts the rows of only one statement among several.
    return tuple(WRITE if step is CHANGE and len(statements) > 1 else step for step in steps)


_cached_steps = lru_cache(maxsize=512)(_steps)


def _placeholder(match: re.Match[str]) -> str:
    """Replaces a quoted name with one word that is no keyword, and drops comments and strings."""
    name = match["name"] or match["mysql_name"]
    return " _" + "_".join(_WORD.findall(name)) if name else " "


def _calls(statement: str) -> bool:
    """Whether a statement calls a function that may write."""
    found = _FUNCTION.findall(_COLUMNS.sub(" ", statement))
    return any(qualified or name not in _NOT_WRITERS for qualified, name in found)


def _step(statement: str) -> SqlStep | None:
    words = _WORD.findall(statement)
    if not words or words[0] in _HARMLESS:
        return None
    verb, name = words[0], words[-1].lstrip("_")
    if verb in _QUERIES:
        return WRITE if _CHANGES_INSIDE.search(statement) else CALL if _calls(statement) else None
    if verb in _CHANGES:
        return WRITE if _calls(statement) else CHANGE
    if verb in ("savepoint", "release"):
        return SqlStep(verb, name)
    if verb in ("rollback", "abort"):
        return SqlStep("rollback to", name) if "to" in words else SqlStep("rollback")
    if verb in ("commit", "end"):
        return COMMIT
    return None if verb == "copy" and "stdout" in words else WRITE
