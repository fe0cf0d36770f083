"""`semel correct` and `redact`: the commands that change a finished key's result."""

from semel.v1 import admin_pb2 as pb
from semel_server import wording
from semel_server.cli import views
from semel_server.cli.output import CommandError, Json, note, print_json, say
from semel_server.cli.remote import (
    Address,
    Key,
    Namespace,
    Operator,
    Reason,
    Revision,
    Scope,
    connect,
    namespace_or_none,
    operator_name,
)
from semel_server.cli.results import (
    Body,
    BodyFile,
    Code,
    Failed,
    Headers,
    Omitted,
    Raw,
    make_usable,
    typed_result,
)


def correct(
    key: Key,
    reason: Reason,
    result: Body = None,
    result_file: BodyFile = None,
    omitted: Omitted = False,
    code: Code = 0,
    header: Headers = None,
    failed: Failed = False,
    raw: Raw = False,
    namespace: Namespace = None,
    scope: Scope = "",
    revision: Revision = "",
    operator: Operator = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Replace a finished key's whole result. The key stays finished."""
    if omitted + (result is not None) + (result_file is not None) != 1:
        raise CommandError("give one of --result, --result-file and --omitted")
    request = pb.CorrectRequest(
        namespace=namespace_or_none(namespace),
        scope=wording.pasted(scope),
        key=key,
        result=typed_result(result, result_file, omitted, code, header, failed),
        reason=reason,
        operator=operator_name(operator),
        revision=revision.strip(),
    )
    with connect(address) as admin:
        asked = pb.HistoryRequest(
            namespace=request.namespace, scope=request.scope, key=key, without_payloads=True
        )
        entry = admin.call("History", asked).entry
        checked = entry.record.HasField("result") and not raw
        if checked and (problem := make_usable(request.result, entry)):
            raise CommandError(problem)
        # The check above holds only for the record as it was read.
        request.revision = request.revision or entry.revision
        _report(admin.call("Correct", request), "Corrected. Retries replay this result.", json)


def redact(
    key: Key,
    reason: Reason,
    namespace: Namespace = None,
    scope: Scope = "",
    revision: Revision = "",
    operator: Operator = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Erase a result's body and headers for good. The key stays finished."""
    request = pb.RedactRequest(
        namespace=namespace_or_none(namespace),
        scope=wording.pasted(scope),
        key=key,
        reason=reason,
        operator=operator_name(operator),
        revision=revision.strip(),
    )
    with connect(address) as admin:
        response = admin.call("Redact", request)
    _report(response, "Redacted. Retries now replay the result as omitted.", json)


def _report(response: pb.CorrectResponse | pb.RedactResponse, text: str, json: bool) -> None:
    if json:
        print_json(views.as_dict(response))
    else:
        say(text)
    if response.entry.has_receipt:
        note(
            "Its receipt, in the application's database, still has the old result, and replays it"
            " once Semel has forgotten the key. To remove that result, run there:"
        )
        note(f"  {_erase_receipt(response.entry)}")


def _erase_receipt(entry: pb.Entry) -> str:
    named = f"namespace={entry.namespace!r}, scope={entry.scope!r}, key={entry.key!r}"
    return f"semel.receipts.erase(db, {named})"
