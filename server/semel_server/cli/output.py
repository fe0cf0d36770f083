"""What commands print. Everything passes through `plain`, so users' text stays text."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated, Any, Literal

import typer

from semel_server.wording import plain


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSONL = "jsonl"


Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
FormatOption = Annotated[Format, typer.Option(case_sensitive=False, help="How to print the rows.")]

# Wider than any row. A key that was wrapped or cut could not be copied.
_WIDTH = 100_000


class CommandError(Exception):
    """Ends the command with its message and exit status 1."""


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def switch(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


def say(text: str = "") -> None:
    """Print a line to standard output."""
    print(plain(text))


def note(text: str) -> None:
    """Print a line to standard error."""
    sys.stdout.flush()
    print(plain(text), file=sys.stderr)


def sheet_form(asked: Format, json: bool) -> Literal["csv", "jsonl"] | None:
    if asked is Format.TABLE:
        return None
    if json:
        raise CommandError("give one of --json and --format")
    return "csv" if asked is Format.CSV else "jsonl"


def print_bytes(text: bytes) -> None:
    """Print exact bytes to a file or pipe, whatever the locale, and plain text to a terminal."""
    if sys.stdout.isatty():
        for line in text.splitlines():
            say(line.decode("utf-8-sig"))
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(text)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


@contextmanager
def progress(label: str) -> Iterator[Callable[[float, float], None]]:
    """A bar on standard error, if that is a terminal. Gives `advance(done, total)`."""
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )
    with bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=max(done, total))


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*header, box=None, show_header=bool(header), pad_edge=False)
    for row in rows:
        table.add_row(*(Text(plain(str(cell))) for cell in row))
    console = Console(width=_WIDTH, color_system=None)
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        print(line.rstrip())
