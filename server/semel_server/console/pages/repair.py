"""Resolving, correcting and redacting. Each goes from a form, through a confirmation, to Semel."""

from dataclasses import dataclass, field
from typing import Any

from starlette.responses import Response

from semel._for_server import error_from_status
from semel.errors import InvalidArgumentError, SemelError, UnavailableError
from semel.v1 import admin_pb2 as pb
from semel.v1.idempotency_pb2 import Result
from semel_server.console import payloads, problems, story
from semel_server.console.display import counted, link, sentence
from semel_server.console.pages.answers import Answers
from semel_server.console.pages.record import read_history
from semel_server.console.pages.targets import Target
from semel_server.console.visit import Visit

_UNCONFIRMED = (
    "Semel did not answer, so this may or may not have been applied. Send it again: it cannot be"
    " applied twice."
)


@dataclass
class Repair:
    """A change on its way through the form and the confirmation, which both display it."""

    # "resolve", "correct" or "redact".
    kind: str
    targets: list[Target]
    answers: Answers
    # What retries will get, once the answers have been read.
    effect: str = ""
    result: Result | None = None
    # Records that the server would not resolve, each with its reason.
    refused: list[tuple[Target, str]] = field(default_factory=list)

    @property
    def http(self) -> bool:
        return any(it.http for it in self.targets)

    @property
    def back(self) -> str:
        first = self.targets[0]
        if len(self.targets) + len(self.refused) > 1:
            return link("/held", namespace=first.namespace)
        return link("/record", namespace=first.namespace, scope=first.scope, key=first.key)

    def request_fields(self, target: Target) -> dict[str, Any]:
        return {
            "namespace": target.namespace,
            "scope": target.scope,
            "key": target.key,
            "revision": target.revision,
            "reason": self.answers.reason,
            "operator": self.answers.operator,
        }


async def resolve(visit: Visit) -> Response:
    return await _serve(visit, "resolve")


async def correct(visit: Visit) -> Response:
    return await _serve(visit, "correct")


async def redact(visit: Visit) -> Response:
    return await _serve(visit, "redact")


async def _serve(visit: Visit, kind: str) -> Response:
    visit.require_admin()
    if not visit.posted:
        return _form(visit, await _from_link(visit, kind))
    repair = _from_form(visit, kind)
    if visit["step"] not in ("review", "apply"):
        return _form(visit, repair)
    applying = visit["step"] == "apply"
    try:
        _read_answers(repair)
        if kind == "resolve":
            return await _resolve(visit, repair, applying=applying)
        return await _replace(visit, repair) if applying else _confirmation(visit, repair)
    except InvalidArgumentError as error:
        return _form(visit, repair, sentence(str(error)))
    except UnavailableError:
        if not applying:
            raise
        return _confirmation(visit, repair, _UNCONFIRMED)
    except SemelError as error:
        if error.reason == "RECORD_CHANGED":
            raise problems.record_changed(repair.back) from None
        raise


async def _from_link(visit: Visit, kind: str) -> Repair:
    """A record's page puts its revision in the link, so the form is for the record as read."""
    entry = (await read_history(visit, with_payloads=kind == "correct")).entry
    repair = Repair(kind, [Target.of(entry)], _blank(visit, http=entry.http))
    if visit["revision"] != entry.revision:
        raise problems.record_changed(repair.back)
    if kind == "correct":
        repair.answers = Answers.correcting(entry.record.result, visit.session.operator)
    return repair


def _from_form(visit: Visit, kind: str) -> Repair:
    targets = [Target.from_field(it) for it in dict.fromkeys(visit.fields.getlist("target"))]
    if not targets:
        way_on = ("Back to the queue", link("/held", namespace=visit["namespace"]))
        text = "Tick the keys that you want to resolve."
        raise problems.Problem(400, "No key is selected", text, way_on=way_on)
    if kind != "resolve" and len(targets) > 1:
        raise problems.broken_link()
    http = any(it.http for it in targets)
    return Repair(
        kind, targets, Answers.typed(visit) if visit["step"] else _blank(visit, http=http)
    )


def _blank(visit: Visit, *, http: bool) -> Answers:
    headers = "Content-Type: application/json" if http else ""
    return Answers(operator=visit.session.operator, headers=headers)


def _read_answers(repair: Repair) -> None:
    finding = repair.answers.finding
    if repair.kind == "redact":
        repair.effect = (
            "The next retry is told that the work has ended, with no body to replay. The work does"
            " not run again."
        )
    elif finding == "not-run" and repair.kind == "resolve":
        repair.effect = story.RUNS_AGAIN
    elif finding == "omitted" or (finding == "result" and len(repair.targets) == 1):
        repair.result = repair.answers.result()
        repair.effect = story.replay(repair.result, http=repair.http)
    else:
        raise InvalidArgumentError("choose what happened")


async def _resolve(visit: Visit, repair: Repair, *, applying: bool) -> Response:
    """The confirmation is the server's own dry run, and passes on only what that accepted."""
    request = pb.ResolveManyRequest(namespace=repair.targets[0].namespace, dry_run=not applying)
    finding = {"not_run": True} if repair.result is None else {"result": repair.result}
    for target in repair.targets:
        request.resolutions.add(attempt=target.attempt, **repair.request_fields(target), **finding)
    response: pb.ResolveManyResponse = await visit.admin.call("ResolveMany", request)
    back, accepted, refused = repair.back, [], []
    for target, resolution in zip(repair.targets, response.resolutions, strict=True):
        if resolution.HasField("entry"):
            accepted.append(target)
        else:
            refused.append((target, resolution.error))
    for _, error in refused:
        refusal = error_from_status(error.code, error.reason, error.message)
        # A mistake in the answers goes back to the form, unless they have just changed other keys.
        mistaken = isinstance(refusal, InvalidArgumentError) and not (applying and accepted)
        if mistaken or isinstance(refusal, UnavailableError) or len(repair.targets) == 1:
            raise refusal
    repair.targets = accepted
    repair.refused = [(target, sentence(error.message)) for target, error in refused]
    if not accepted or (applying and refused):
        return visit.render("refused.html", 409, repair=repair, back=back)
    if not applying:
        return _confirmation(visit, repair)
    what = "Resolved" if len(accepted) == 1 else f"Resolved {counted(len(accepted), 'key')}"
    return visit.redirect(back, f"{what}. {repair.effect}")


async def _replace(visit: Visit, repair: Repair) -> Response:
    named = repair.request_fields(repair.targets[0])
    if repair.kind == "correct":
        await visit.admin.call("Correct", pb.CorrectRequest(result=repair.result, **named))
    else:
        await visit.admin.call("Redact", pb.RedactRequest(**named))
    return visit.redirect(repair.back, f"{repair.kind.capitalize()}ed. {repair.effect}")


def _form(visit: Visit, repair: Repair, error: str = "") -> Response:
    return visit.render("repair.html", 400 if error else 200, repair=repair, error=error)


def _confirmation(visit: Visit, repair: Repair, error: str = "") -> Response:
    body = repair.result and payloads.show(repair.result.body, as_stored=True)
    return visit.render(
        "confirm.html", 503 if error else 200, repair=repair, body=body, error=error
    )
