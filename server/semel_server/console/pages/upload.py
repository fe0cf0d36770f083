"""Resolves keys from an uploaded file of outcomes: a form, a preview, and the change."""

from typing import NamedTuple

from starlette.responses import Response

from semel.errors import InvalidArgumentError, UnavailableError
from semel.v1 import admin_pb2 as pb
from semel_server import sheets
from semel_server.console import problems, resolving, story
from semel_server.console.display import sentence
from semel_server.console.pages.answers import FormAnswers, usable
from semel_server.console.pages.repair import show_outcome
from semel_server.console.queue import MOST_KEYS, all_matching
from semel_server.console.resolving import LeftOut, OperatorFinding
from semel_server.console.sessions import remember
from semel_server.console.targets import Target
from semel_server.console.visit import Visit

_Name = tuple[str, str, str]


class _Sheet(NamedTuple):
    """The rows of an uploaded file, sorted by whether they can be applied."""

    findings: list[OperatorFinding]
    left_out: list[LeftOut]
    # By line, the rows that cannot be used.
    mistakes: dict[int, str]
    # How many rows have no outcome.
    blank: int


async def upload(visit: Visit) -> Response:
    visit.require_admin()
    if not visit.posted:
        return _form(visit, FormAnswers(operator=visit.session.operator))
    answers = FormAnswers.typed(visit)
    try:
        answers.require_name(visit)
        sheet = await _read(visit, answers.reason)
        if sheet.mistakes:
            return _form(visit, answers, "Mend these rows, and upload the file again.", sheet)
        outcome = await resolving.resolve(
            visit.admin, sheet.findings, answers.operator, dry_run=True
        )
    except InvalidArgumentError as error:
        return _form(visit, answers, sentence(str(error)))
    outcome.refused += sheet.left_out
    if not outcome.resolved:
        return show_outcome(visit, outcome)
    name = remember(visit.session.uploads, outcome.resolved)
    return _preview(visit, name, outcome, answers, sheet.blank)


async def apply(visit: Visit) -> Response:
    """Applies what a preview showed, and nothing else."""
    visit.require_admin()
    findings = visit.session.uploads.get(visit["upload"])
    if findings is None:
        raise problems.stale_form(visit.back)
    answers = FormAnswers.typed(visit)
    try:
        answers.require_name(visit)
        outcome = await resolving.resolve(visit.admin, findings, answers.operator, dry_run=False)
    except UnavailableError:
        again = resolving.ResolveSummary(findings)
        return _preview(visit, visit["upload"], again, answers, error=problems.UNCONFIRMED)
    return show_outcome(visit, outcome)


async def _read(visit: Visit, reason: str) -> _Sheet:
    try:
        rows = sheets.read_rows(visit.uploaded)
    except ValueError as error:
        raise InvalidArgumentError(f"the file cannot be read: {error}") from None
    mistakes = {row.line: sentence(row.problem) for row in rows if row.problem}
    decided = [row for row in rows if row.has_finding and not row.problem]
    if not (decided or mistakes):
        raise InvalidArgumentError("no row of the file has an outcome")
    if len(decided) > MOST_KEYS:
        raise InvalidArgumentError(f"a file may resolve {MOST_KEYS:,} keys at most")
    sheet = _Sheet([], [], mistakes, len(rows) - len(decided) - len(mistakes))
    entries = await _entries(visit, [_name(row.request) for row in decided])
    for row in decided:
        request, entry = row.request, entries[_name(row.request)]
        if isinstance(entry, UnavailableError):
            unread = pb.Entry(namespace=request.namespace, scope=request.scope, key=request.key)
            sheet.left_out.append(LeftOut(Target.of(unread), sentence(str(entry))))
            continue
        target = Target.of(entry).as_seen(request.attempt, request.revision or entry.revision)
        if request.not_run and entry.in_doubt and target.ran:
            sheet.left_out.append(LeftOut(target, story.SHOWS_A_RUN))
            continue
        try:
            result = None if request.not_run else usable(entry, request.result)
        except InvalidArgumentError as error:
            mistakes[row.line] = sentence(str(error))
            continue
        sheet.findings.append(OperatorFinding(target, result, request.reason or reason))
    return sheet


async def _entries(visit: Visit, names: list[_Name]) -> dict[_Name, pb.Entry | UnavailableError]:
    """Fetch the named records. Most are still in doubt, and one listing gives those.

    A record in a shard that the listing passed over gets the server's error instead.
    """
    entries: dict[_Name, pb.Entry | UnavailableError] = {}
    incomplete: dict[str, bool] = {}
    for namespace in {namespace for namespace, _, _ in names}:
        listed = await all_matching(visit.admin, pb.ListRequest(namespace=namespace, in_doubt=True))
        entries |= {(namespace, it.scope, it.key): it for it in listed.entries}
        incomplete[namespace] = listed.incomplete
    for namespace, scope, key in set(names) - entries.keys():
        asked = pb.HistoryRequest(namespace=namespace, scope=scope, key=key, without_payloads=True)
        try:
            entries[namespace, scope, key] = (await visit.admin.call("History", asked)).entry
        except UnavailableError as error:
            if not (incomplete[namespace] and error.reason == "STORE_UNAVAILABLE"):
                raise
            entries[namespace, scope, key] = error
    return entries


def _name(request: pb.ResolveRequest) -> _Name:
    return request.namespace, request.scope, request.key


def _form(
    visit: Visit, answers: FormAnswers, error: str = "", sheet: _Sheet | None = None
) -> Response:
    mistakes = sorted(sheet.mistakes.items()) if sheet else []
    status = 400 if error else 200
    return visit.render("upload.html", status, answers=answers, error=error, mistakes=mistakes)


def _preview(
    visit: Visit,
    name: str,
    outcome: resolving.ResolveSummary,
    answers: FormAnswers,
    blank: int = 0,
    error: str = "",
) -> Response:
    return visit.render(
        "preview.html",
        503 if error else 200,
        upload=name,
        outcome=outcome,
        answers=answers,
        blank=blank,
        error=error,
    )
