"""The command line."""

import io
import re
import sys
from typing import Annotated

import typer

import semel
from semel_server.cli import (
    bench,
    console,
    erase,
    gateway,
    read,
    reconcile,
    recover,
    repair,
    resolve,
    serve,
    tokens,
    transfer,
)
from semel_server.cli.output import CommandError, note, say
from semel_server.core.errors import ConfigError
from semel_server.core.timings import Timings

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (
    serve.serve,
    serve.migrate,
    serve.doctor,
    recover.recover,
    gateway.gateway,
    reconcile.reconcile,
    console.console,
):
    app.command(context_settings={"allow_extra_args": True})(command)
for offline in (transfer.export, transfer.retire, transfer.rekey):
    app.command(context_settings={"allow_extra_args": True})(offline)
app.command("import", context_settings={"allow_extra_args": True})(transfer.import_records)
app.command()(tokens.token)
app.command()(read.lookup)
app.command("list")(read.list_records)
app.command()(read.stats)
app.command()(resolve.resolve)
app.command()(repair.correct)
app.command()(repair.redact)
app.command()(erase.erase)
app.command("hash")(read.hash_key)
app.command()(bench.bench)


def _print_version(asked: bool) -> None:
    if asked:
        say(f"semel {semel.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Semel: idempotency as a service."""


def run(timings: Timings) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # The parser's own error would quote the argument, password and all.
        if re.search(r"^[^\0]*://|\0--[\w-]+\s[^\0]*://", "\0".join(sys.argv[1:])):
            raise ConfigError("give a command, then each option and its URL as two arguments")
        app(prog_name="semel", obj=timings)
    except (ConfigError, CommandError) as error:
        note(f"semel: {error}")
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except UnicodeEncodeError:
        note("semel: arguments must be UTF-8")
        sys.exit(2)
