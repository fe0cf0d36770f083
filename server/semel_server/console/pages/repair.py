"""Resolving, correcting and redacting. Each goes from a form, through a confirmation, to Semel."""

from dataclasses import dataclass, field

from starlette.responses import Response

from semel.errors import InvalidArgumentError, SemelError, UnavailableError
from semel.v1 import admin_pb2 as pb
from semel.v1.idempotency_pb2 import Result
from semel_server.console import payloads, problems, resolving, story
from semel_server.console.display import sentence
from semel_server.console.pages import corrections
from semel_server.console.pages.answers import FormAnswers, usable
from semel_server.console.pages.held import selection
from semel_server.console.pages.record import read_history
from semel_server.console.resolving import LeftOut, OperatorFinding
from semel_server.console.targets import Target
from semel_server.console.visit import Visit
from semel_server.wording import counted


@dataclass
class Repair:
    """A pending resolve, correction or redaction, which the form and the confirmation display."""

    # "resolve", "correct" or "redact".
    kind: str
    targets: list[Target]
    answers: FormAnswers
    # The page that it began on, with that page's filters.
    back: str
    # What to store, once the answers have been read.
    result: Result | None = None
    left_out: list[LeftOut] = field(default_factory=list)
    # How many keys the queue had shown, if another number match now.
    shown: str = ""

    @property
    def http(self) -> bool:
        return any(it.http for it in self.targets)

    @property
    def findings(self) -> list[OperatorFinding]:
        return [
            OperatorFinding(it, self._result_for(it), self.answers.reason) for it in self.targets
        ]

    @property
    def effect(self) -> str:
        """What retries will get."""
        if self.kind == "redact":
            return story.REDACTED
        effects = {it.target.http: it.effect for it in self.findings}
        if len(set(effects.values())) == 1:
            return effects.popitem()[1]
        return f"{effects[False]} An HTTP request gets status {self.answers.code.strip()}."

    def _result_for(self, target: Target) -> Result | None:
        if self.result is None or not (self.result.omitted and self.http):
            return self.result
        # The form's status is for the HTTP requests among the keys, and says whether they failed.
        failed = self.result.code >= 400
        return Result(code=self.result.code if target.http else 0, failed=failed, omitted=True)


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
    repair = await _from_filters(visit) if visit["all"] else _from_form(visit, kind)
    if visit["step"] not in ("review", "apply"):
        return _form(visit, repair)
    applying = visit["step"] == "apply"
    try:
        repair.answers.require_name(visit)
        await _read_answers(visit, repair)
        if kind == "resolve":
            return await _resolve(visit, repair, applying=applying)
        return await _replace(visit, repair) if applying else _confirmation(visit, repair)
    except InvalidArgumentError as error:
        return _form(visit, repair, sentence(str(error)))
    except UnavailableError:
        if not applying:
            raise
        return _confirmation(visit, repair, problems.UNCONFIRMED)
    except SemelError as error:
        if error.reason == "RECORD_CHANGED":
            raise problems.record_changed(repair.targets[0].address) from None
        raise


async def _from_link(visit: Visit, kind: str) -> Repair:
    """Start a repair from a link on a record's page.

    The link has the record's revision, so the form is for the record as the operator read it.
    """
    entry = (await read_history(visit, with_payloads=kind == "correct")).entry
    target = Target.of(entry)
    if visit["revision"] != entry.revision:
        raise problems.record_changed(target.address)
    answers = _blank(visit, [target])
    if kind == "correct":
        answers = corrections.as_form(entry.record.result, visit.session.operator)
    return Repair(kind, [target], answers, target.address)


async def _from_filters(visit: Visit) -> Repair:
    """Start a repair of every key that matches the queue's filters.

    From here on the form names each key, so one that is held later is not swept in.
    """
    matching = [Target.of(entry) for entry in (await selection(visit)).entries]
    targets = [it for it in matching if not it.ran]
    if not targets:
        raise problems.nothing_selected(visit.back)
    repair = Repair("resolve", targets, _blank(visit, targets), visit.back)
    repair.left_out = [LeftOut(it, story.SHOWS_A_RUN) for it in matching if it.ran]
    repair.shown = "" if visit["all"] == str(len(matching)) else visit["all"]
    return repair


def _from_form(visit: Visit, kind: str) -> Repair:
    targets = [Target.from_field(it) for it in dict.fromkeys(visit.fields.getlist("target"))]
    if not targets:
        raise problems.nothing_selected(visit.back)
    if kind != "resolve" and len(targets) > 1:
        raise problems.broken_link()
    answers = FormAnswers.typed(visit) if visit["step"] else _blank(visit, targets)
    return Repair(kind, targets, answers, visit.back)


def _blank(visit: Visit, targets: list[Target]) -> FormAnswers:
    headers = "Content-Type: application/json" if any(it.http for it in targets) else ""
    return FormAnswers(operator=visit.session.operator, headers=headers)


async def _read_answers(visit: Visit, repair: Repair) -> None:
    finding = repair.answers.finding
    if repair.kind == "redact" or (finding == "not-run" and repair.kind == "resolve"):
        return
    if finding == "omitted" or (finding == "result" and len(repair.targets) == 1):
        repair.result = repair.answers.result()
        if not repair.result.omitted:
            repair.result = await _checked(visit, repair, repair.result)
    else:
        raise InvalidArgumentError("choose what happened")


async def _checked(visit: Visit, repair: Repair, typed: Result) -> Result:
    target = repair.targets[0]
    request = pb.HistoryRequest(
        namespace=target.namespace,
        scope=target.scope,
        key=target.key,
        without_payloads=repair.kind != "correct",
    )
    entry = (await visit.admin.call("History", request)).entry
    if repair.kind == "resolve":
        return usable(entry, typed)
    if entry.revision != target.revision:
        raise problems.record_changed(target.address)
    return corrections.corrected(entry, repair.answers)


async def _resolve(visit: Visit, repair: Repair, *, applying: bool) -> Response:
    """Resolve the keys, or show the confirmation page.

    The confirmation is the server's own dry run, and passes on only what that accepted.
    """
    answers, findings = repair.answers, repair.findings
    outcome = await resolving.resolve(visit.admin, findings, answers.operator, dry_run=not applying)
    for refused in outcome.refused:
        # A mistake in the answers goes back to the form, unless they have just changed other keys.
        mistaken = isinstance(refused.error, InvalidArgumentError)
        changed_others = applying and outcome.resolved
        if refused.error and not changed_others and (mistaken or len(findings) == 1):
            raise refused.error
    if applying or not outcome.resolved:
        return show_outcome(visit, outcome)
    repair.targets = [it.target for it in outcome.resolved]
    repair.left_out = outcome.refused + outcome.already
    return _confirmation(visit, repair)


def show_outcome(visit: Visit, outcome: resolving.ResolveSummary) -> Response:
    """Show what became of each key.

    If all were resolved with the same effect, a notice on the starting page says so instead.
    """
    effects = outcome.by_effect
    if len(outcome.resolved) < outcome.total or len(effects) > 1:
        return visit.render("outcome.html", 409 if outcome.refused else 200, outcome=outcome)
    what = "Resolved" if outcome.total == 1 else f"Resolved {counted(outcome.total, 'key')}"
    return visit.redirect(visit.back, f"{what}. {next(iter(effects))}")


async def _replace(visit: Visit, repair: Repair) -> Response:
    target = repair.targets[0]
    request: pb.CorrectRequest | pb.RedactRequest = pb.RedactRequest()
    if repair.kind == "correct":
        request = pb.CorrectRequest(result=repair.findings[0].result)
    request.namespace, request.scope, request.key = target.namespace, target.scope, target.key
    request.revision = target.revision
    request.reason, request.operator = repair.answers.reason, repair.answers.operator
    await visit.admin.call(repair.kind.capitalize(), request)
    return visit.redirect(repair.back, f"{repair.kind.capitalize()}ed. {repair.effect}")


def _form(visit: Visit, repair: Repair, error: str = "") -> Response:
    return visit.render("repair.html", 400 if error else 200, repair=repair, error=error)


def _confirmation(visit: Visit, repair: Repair, error: str = "") -> Response:
    shown = repair.result and payloads.uncompressed(repair.result)
    body = shown and payloads.show(shown.body, as_stored=True)
    return visit.render(
        "confirm.html", 503 if error else 200, repair=repair, body=body, error=error
    )
