"""`semel token`."""

import json as jsonlib
import secrets
from enum import StrEnum
from typing import Annotated

import typer

from semel_server.cli.output import CommandError, Json, option, print_json, say


class RoleName(StrEnum):
    SUPPORT = "support"
    RECONCILER = "reconciler"
    READ = "read"
    WRITE = "write"
    ADMIN = "admin"


def token(
    caller: Annotated[str, typer.Argument(metavar="CALLER", help="A name for logs and history.")],
    namespace: Annotated[
        list[str] | None, option("NAME", "May be repeated. '*' means all. [default: default]")
    ] = None,
    role: Annotated[RoleName, typer.Option(case_sensitive=False)] = RoleName.WRITE,
    json: Json = False,
) -> None:
    """Make a bearer token and its configuration. Nothing is saved."""
    from pydantic import TypeAdapter, ValidationError

    from semel_server.config.model import DEFAULT_NAMESPACE, EVERY_NAMESPACE, Name
    from semel_server.service.access import token_digest

    caller = caller.strip()
    listed = ",".join(namespace or [DEFAULT_NAMESPACE])
    namespaces = [name.strip() for name in listed.split(",")]
    for name in [caller, *(name for name in namespaces if name != EVERY_NAMESPACE)]:
        try:
            TypeAdapter(Name).validate_python(name)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise CommandError(f"the name {name!r} {problem}") from None
    # The prefix lets a scanner for leaked secrets recognise it.
    secret = f"semel_{secrets.token_hex(32)}"
    config = (
        f"[callers.{jsonlib.dumps(caller) if '.' in caller else caller}]\n"
        f'token_sha256 = ["{token_digest(secret)}"]\n'
        f"namespaces = {jsonlib.dumps(namespaces)}\n"
        f'role = "{role}"\n'
    )
    if json:
        print_json({"token": secret, "token_sha256": token_digest(secret), "config": config})
        return
    say("Give this token to the caller, as SEMEL_TOKEN. It cannot be shown again:")
    print(f"\n{secret}\n")
    say("Add this to every server's configuration file, and reload them with SIGHUP:")
    print(f"\n{config}", end="")
