"""`semel erase`: removes what one account's records hold."""

from copy import copy
from typing import Annotated

from semel.v1 import admin_pb2 as pb
from semel_server.cli.output import CommandError, Json, note, option, print_json, progress, say
from semel_server.cli.remote import (
    Address,
    AdminConnection,
    DryRun,
    Namespace,
    Operator,
    Reason,
    connect,
    namespace_or_none,
    operator_name,
)
from semel_server.wording import pasted, unreached

_COUNTS = ("matched", "erased", "held", "in_progress", "with_receipt")


def erase(
    reason: Reason,
    account: Annotated[str, option("ID", "As your code gives it, under every operation.")] = "",
    scope: Annotated[str, option("TEXT", "Or exactly this scope.")] = "",
    dry_run: DryRun = False,
    namespace: Namespace = None,
    operator: Operator = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Erase an account's results, failure messages, checkpoints and labels. Its keys stay used."""
    account, scope = pasted(account), pasted(scope)
    if bool(account) == bool(scope):
        raise CommandError("give one of --account and --scope")
    request = pb.EraseRequest(
        namespace=namespace_or_none(namespace),
        account=account or None,
        scope=scope or None,
        reason=reason,
        operator=operator_name(operator),
        dry_run=dry_run,
    )
    with connect(address) as admin:
        pages = _walk(admin, request)
        counts = {name: sum(getattr(page, name) for page in pages) for name in _COUNTS}
        corrupt_ids = [record_id for page in pages for record_id in page.corrupt_ids]
        missing = _missing(pages)
        if json:
            gaps = {"corrupt_ids": corrupt_ids} | ({"missing_shards": missing} if missing else {})
            print_json(counts | gaps)
        else:
            _summarise(counts, dry_run)
        for record_id in corrupt_ids:
            note(f"The row with id {record_id} cannot be read, and may be this account's.")
        if missing:
            note(f"semel: not finished: {unreached(missing)}. The account may have data there.")
            note("Run this again when every shard is back.")
        admin.incomplete = bool(corrupt_ids or missing)
        if counts["with_receipt"]:
            _point_to_receipts(request, counts["with_receipt"])
        if not namespace:
            _look_in_other_namespaces(admin, request)


def _look_in_other_namespaces(admin: AdminConnection, done: pb.EraseRequest) -> None:
    """Name each other namespace that has, or may have, the account's data, and exit with 1.

    They are not erased unasked, since the same id may be another account there.
    """
    known = admin.call("Namespaces", pb.NamespacesRequest()).namespaces
    for other in known:
        if other.name == (done.namespace or "default"):
            continue
        request = copy(done)
        request.namespace, request.dry_run, request.page_token = other.name, True, ""
        try:
            pages = _walk(admin, request)
        except CommandError as error:
            note(f"Namespace {other.name} could not be checked: {error}")
        else:
            if left := sum(page.erased for page in pages):
                add = f"Add --namespace {other.name}"
                note(f"Records with data in another namespace: {left:,}. {add}.")
            elif missing := _missing(pages):
                note(f"Namespace {other.name} could not be checked in full: {unreached(missing)}.")
            else:
                continue
        admin.incomplete |= not done.dry_run


def _walk(admin: AdminConnection, request: pb.EraseRequest) -> list[pb.EraseResponse]:
    pages: list[pb.EraseResponse] = []
    with progress("Searching" if request.dry_run else "Erasing") as advance:
        while not pages or request.page_token:
            try:
                pages.append(admin.call("Erase", request))
            except CommandError as error:
                if _missing(pages) and pages[-1].progress == 1:
                    break  # The server refuses to call such an erasure finished.
                began = pages and not request.dry_run
                again = "; some records may be erased, so run it again" if began else ""
                raise CommandError(f"{error}{again}") from None
            request.page_token = pages[-1].next_page_token
            advance(pages[-1].progress, 1)
    return pages


def _missing(pages: list[pb.EraseResponse]) -> list[str]:
    return list(dict.fromkeys(shard for page in pages for shard in page.missing_shards))


def _summarise(counts: dict[str, int], dry_run: bool) -> None:
    verb = "Would erase" if dry_run else "Erased"
    say(f"{verb} the data in {counts['erased']:,} of {counts['matched']:,} matching records.")
    if counts["held"]:
        say(f"Unfinished and without a checkpoint, so held until resolved: {counts['held']:,}.")
    if counts["in_progress"]:
        say(f"Still in progress: {counts['in_progress']:,}. Their results will not be kept.")


def _point_to_receipts(request: pb.EraseRequest, count: int) -> None:
    owner = f"account={request.account!r}" if request.account else f"scope={request.scope!r}"
    note(
        f"With a receipt: {count:,}. The application's database still has those results."
        " To erase them, run there:"
    )
    note(f"  semel.receipts.erase(db, namespace={request.namespace or 'default'!r}, {owner})")
