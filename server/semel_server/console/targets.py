"""Identifies a record, at the revision that someone saw, in the forms that change it."""

import msgspec

from semel.v1 import admin_pb2 as pb
from semel_server.console import problems
from semel_server.console.display import link
from semel_server.verdict import shows_a_run


class Target(msgspec.Struct, frozen=True, array_like=True):
    """A record and its revision. The server refuses a change if the record has moved on since."""

    namespace: str
    scope: str
    key: str
    attempt: int
    revision: str
    http: bool
    has_receipt: bool
    # Its own record says that work was done.
    ran: bool

    @classmethod
    def of(cls, entry: pb.Entry) -> "Target":
        name = (entry.namespace, entry.scope, entry.key)
        facts = (entry.http, entry.has_receipt, shows_a_run(entry))
        return cls(*name, entry.record.attempt, entry.revision, *facts)

    @classmethod
    def from_field(cls, text: str) -> "Target":
        try:
            target = msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError:
            raise problems.broken_link() from None
        # With no revision, the server would change the record however it stood.
        if not (target.revision and 0 < target.attempt < 2**63):
            raise problems.broken_link()
        return target

    def as_seen(self, attempt: int, revision: str) -> "Target":
        return msgspec.structs.replace(self, attempt=attempt, revision=revision)

    @property
    def address(self) -> str:
        return link("/record", namespace=self.namespace, scope=self.scope, key=self.key)

    @property
    def field(self) -> str:
        return msgspec.json.encode(self).decode()
