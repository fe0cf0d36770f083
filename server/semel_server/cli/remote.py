"""How the admin commands reach a server, and the options that they share."""

import getpass
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import grpc
import typer

from semel._for_server import Endpoint, error_from_rpc
from semel.errors import SemelError
from semel.v1 import admin_pb2 as pb
from semel.v1.admin_pb2_grpc import AdminServiceStub
from semel_server.cli.output import CommandError, note, option
from semel_server.wording import pasted, unreached

_TIMEOUT = 60.0


def pasted_key(key: str) -> str:
    if key := pasted(key):
        return key
    raise CommandError("the key must not be empty")


Address = Annotated[
    str | None, option("HOST:PORT", "The server. [default: SEMEL_ADDRESS, or 127.0.0.1:50051]")
]
Namespaces = Annotated[
    str | None, option("NAME", "[default: SEMEL_NAMESPACE, or all that your token may use]")
]
Namespace = Annotated[str | None, option("NAME", "[default: SEMEL_NAMESPACE, or default]")]
Operator = Annotated[str | None, option("NAME", "Who decided. [default: your login name]")]
Reason = Annotated[str, option("TEXT", "Why. It is kept in the record's history.")]
Scope = Annotated[str, option("TEXT", "As `semel lookup` shows it. [default: the empty scope]")]
Revision = Annotated[
    str, option("HEX", "As `semel lookup` shows it. Refuses a record that has changed since.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would change, and stop.")]
Key = Annotated[
    str,
    typer.Argument(
        metavar="KEY", help="The idempotency key.", show_default=False, callback=pasted_key
    ),
]


class AdminConnection:
    """One command's connection to AdminService. Set `incomplete` to exit with 1 at the end."""

    def __init__(self, endpoint: Endpoint, channel: grpc.Channel) -> None:
        self._endpoint = endpoint
        self._stub = AdminServiceStub(channel)
        self.incomplete = False
        self._missing: set[str] = set()

    def call(self, method: str, request: object) -> Any:
        send = getattr(self._stub, method)
        try:
            return send(request, timeout=_TIMEOUT, metadata=self._endpoint.metadata)
        except grpc.RpcError as failure:
            error = error_from_rpc(failure)
            raise CommandError(f"{error}{self._advice(error)}") from None

    def namespaces(self, given: str | None) -> list[str]:
        """The namespace that was named, or else all that this server can answer for."""
        if chosen := namespace_or_none(given):
            return [chosen]
        found: pb.NamespacesResponse = self.call("Namespaces", pb.NamespacesRequest())
        for it in found.namespaces:
            if it.home:
                note(f"Namespace {it.name} is left out: ask its home region, {it.home}.")
        return [it.name for it in found.namespaces if not it.home]

    @contextmanager
    def skipping(self, namespace: str, among: list[str]) -> Iterator[None]:
        """Report an error in one of several namespaces, and go on to the next.

        One namespace's store may be down. That must not hide what the others hold.
        """
        try:
            yield
        except CommandError as error:
            if len(among) == 1:
                raise
            note(f"semel: namespace {namespace} is left out: {error}")
            self.incomplete = True

    def note_missing(self, shards: Iterable[str]) -> None:
        """Name, once each, the shards that a reply has left out."""
        if new := [shard for shard in shards if shard not in self._missing]:
            note(f"semel: {unreached(new)}, so this covers only the other shards.")
            self._missing.update(new)
            self.incomplete = True

    def _advice(self, error: SemelError) -> str:
        if error.reason == "UNAUTHENTICATED":
            return " (set SEMEL_TOKEN to a token with the admin or support role)"
        if error.reason == "UNAVAILABLE":
            tls = "with TLS" if self._endpoint.secure else "without TLS"
            return f" (tried {self._endpoint.address} {tls}; see SEMEL_ADDRESS and SEMEL_TLS_CA)"
        return ""


@contextmanager
def connect(address: str | None) -> Iterator[AdminConnection]:
    """Connect to AdminService for the length of a command.

    Tokens and TLS come only from variables: other users can read a command's arguments.
    """
    try:
        endpoint = Endpoint.from_environment(address and address.strip())
        channel = endpoint.open()
    except SemelError as error:
        raise CommandError(str(error)) from None
    with channel:
        admin = AdminConnection(endpoint, channel)
        yield admin
    if admin.incomplete:
        raise typer.Exit(1)


def namespace_or_none(given: str | None) -> str | None:
    return (given or os.environ.get("SEMEL_NAMESPACE", "")).strip() or None


def operator_name(given: str | None) -> str:
    try:
        return given or getpass.getuser()
    except (KeyError, OSError):
        raise CommandError("your user has no name here; say who you are with --operator") from None
