"""The command line."""

import sys

import typer

from semel_server.cli import serve
from semel_server.errors import ConfigError

app = typer.Typer(
    help="Semel: idempotency as a service.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.command()(serve.migrate)


def run() -> None:
    try:
        app(prog_name="semel")
    except ConfigError as error:
        line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(error))
        print(f"semel: {line}", file=sys.stderr)
        sys.exit(2)
