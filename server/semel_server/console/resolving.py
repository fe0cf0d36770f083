"""Sends any number of findings to the server, and sorts out what became of each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from semel._for_server import error_from_status
from semel.errors import SemelError, UnavailableError
from semel.v1 import admin_pb2 as pb
from semel.v1.idempotency_pb2 import Result
from semel_server import wording
from semel_server.console import story
from semel_server.console.admin import AdminClient
from semel_server.console.display import sentence
from semel_server.console.targets import Target
from semel_server.core import limits

# With the last result and every name, a request then stays under the server's 4 MiB.
_REQUEST_BYTES = limits.RESULT_BYTES


class OperatorFinding(NamedTuple):
    """What someone found out about one record. With no result, nothing happened."""

    target: Target
    result: Result | None
    reason: str

    @property
    def effect(self) -> str:
        if self.result is None:
            return story.RUNS_AGAIN
        return story.replay(self.result, http=self.target.http)


class LeftOut(NamedTuple):
    """A record that was not resolved, and why."""

    target: Target
    why: str
    error: SemelError | None = None


@dataclass
class ResolveSummary:
    """The findings that were sent, grouped by what the server did with each."""

    resolved: list[OperatorFinding] = field(default_factory=list)
    # Resolved before, and the same way. The reply to an earlier press may have been lost.
    already: list[LeftOut] = field(default_factory=list)
    refused: list[LeftOut] = field(default_factory=list)

    @property
    def total(self) -> int:
        return len(self.resolved) + len(self.already) + len(self.refused)

    @property
    def by_effect(self) -> dict[str, list[OperatorFinding]]:
        groups: dict[str, list[OperatorFinding]] = {}
        for finding in self.resolved:
            groups.setdefault(finding.effect, []).append(finding)
        return groups


async def resolve(
    admin: AdminClient, findings: Sequence[OperatorFinding], operator: str, *, dry_run: bool
) -> ResolveSummary:
    """Send the findings with ResolveMany.

    Raises UnavailableError if some may not have been applied. Sending them again is safe.
    """
    outcome = ResolveSummary()
    for part in _parts(findings):
        request = pb.ResolveManyRequest(namespace=part[0].target.namespace, dry_run=dry_run)
        request.resolutions.extend(_request(it, operator) for it in part)
        response: pb.ResolveManyResponse = await admin.call("ResolveMany", request)
        for finding, resolution in zip(part, response.resolutions, strict=True):
            _note(outcome, finding, resolution, dry_run=dry_run)
    return outcome


def _parts(findings: Sequence[OperatorFinding]) -> list[list[OperatorFinding]]:
    """Split the findings into groups that each fit in one request."""
    parts: list[list[OperatorFinding]] = []
    ordered = sorted(findings, key=lambda it: it.target.namespace)
    for _, group in groupby(ordered, lambda it: it.target.namespace):
        size = _REQUEST_BYTES
        for finding in group:
            if size >= _REQUEST_BYTES or len(parts[-1]) == limits.RESOLUTIONS:
                parts.append([])
                size = 0
            parts[-1].append(finding)
            size += finding.result.ByteSize() if finding.result else 0
    return parts


def _request(finding: OperatorFinding, operator: str) -> pb.ResolveRequest:
    target = finding.target
    request = pb.ResolveRequest(
        scope=target.scope,
        key=target.key,
        attempt=target.attempt,
        revision=target.revision,
        result=finding.result,
        reason=finding.reason,
        operator=operator,
    )
    if finding.result is None:
        request.not_run = True
    return request


def _note(
    outcome: ResolveSummary, finding: OperatorFinding, resolution: pb.Resolution, *, dry_run: bool
) -> None:
    """Add one finding to the summary, by the server's reply to it."""
    if resolution.HasField("entry"):
        outcome.resolved.append(finding)
        return
    said, earlier = resolution.error, resolution.current.resolved
    error = error_from_status(said.code, said.reason, said.message)
    if isinstance(error, UnavailableError) and not dry_run:
        raise error
    if earlier.attempt != finding.target.attempt:
        outcome.refused.append(LeftOut(finding.target, sentence(said.message), error))
        return
    ran = earlier.action == pb.ACTION_RESOLVED_WITH_RESULT
    how = "the work happened" if ran else "nothing happened"
    why = f"Already resolved by {earlier.who} on {wording.utc(earlier.at)}: {how}."
    if resolution.current.in_doubt:
        outcome.refused.append(LeftOut(finding.target, f"{why} It is in doubt again."))
    elif ran == (finding.result is not None):
        outcome.already.append(LeftOut(finding.target, why))
    else:
        outcome.refused.append(LeftOut(finding.target, f"{why} That is not what you found."))
