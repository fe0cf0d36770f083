"""Makes Semel's processes write down what they know. It changes none of their decisions."""

import os

from tests.ledger import mutants
from tests.ledger.journal import Journal

note = Journal(os.environ["LEDGER_JOURNAL"]).note


def names(scope: str, key: str) -> tuple[str, str]:
    """The payment and the step that a record stands for."""
    step, _, account = scope.partition(":")
    return f"{account}/{key}", step


def tap_client() -> None:
    """Notes each grant, and signs each Claim with the pid, since its grant may never arrive."""
    from semel._attempt.grant import Grant
    from semel._transport import wire

    claim_request, make_grant = wire.claim_request, Grant.__init__

    def signed(*args, **kwargs):
        request = claim_request(*args, **kwargs)
        request.attempt_id = f"{os.getpid()}-{request.attempt_id}"
        return request

    def noted(grant, session, scope, key, claim):
        note("granted", *names(scope, key), claim.response.attempt)
        make_grant(grant, session, scope, key, claim)

    wire.claim_request, Grant.__init__ = signed, noted
    mutants.apply("client")


def tap_server() -> None:
    """Notes each result that arrives, and whose open attempt each retry meets."""
    from semel_server.core import commands, rules
    from semel_server.core.record import Status
    from semel_server.service import decode

    decide = rules.decide

    def finish(*fields):
        command = commands.Finish(*fields)
        note("heard", *names(command.scope, command.key))
        return command

    def noted(stored, command, *times):
        if isinstance(command, commands.Claim) and stored and stored.status is Status.STARTED:
            owner = int(stored.attempt_id.partition("-")[0])
            note("owned", *names(stored.scope, stored.key), stored.attempt, owner)
        return decide(stored, command, *times)

    decode.Finish, rules.decide = finish, noted
    mutants.apply("server")
