"""A store's lost writes, as admin replies show them."""

from semel.v1 import admin_pb2 as pb
from semel_server.core.record import Record
from semel_server.service.encode import fill_time
from semel_server.service.routes import Route
from semel_server.trust.notes import Finding, LossKind
from semel_server.trust.recovery import Choice, recoveries_in


def fill_finding(out: pb.StoreFinding, finding: Finding) -> None:
    out.kind, out.summary = finding.kind, finding.summary
    fill_time(out.found_at, finding.found_at)
    fill_time(out.lost_from, finding.lost_from)
    fill_time(out.lost_until, finding.lost_until)


def fill_loss(
    out: pb.StoreFinding, route: Route, record_id: bytes, record: Record | None, now: int
) -> None:
    """Show the latest loss that may have taken some of this key's past, if there is one."""
    link, policy = route.shard_of(record_id).engine.link, route.policy
    if link.finding and not _finished_by(record, link.finding.lost_from):
        fill_finding(out, link.finding)
        return
    # A key that is first seen this long after a loss would have been forgotten without one.
    remembered = max(policy.retention, policy.max_retention) + policy.tombstone
    first_seen = record.created_at if record else now
    for it in reversed(recoveries_in(link.notes)):
        recent = it.choice is Choice.ACCEPT_LOSS and first_seen < it.at + remembered
        if recent and not _finished_by(record, it.lost_from):
            out.kind, out.summary = LossKind.LOST_WRITES, it.summary
            fill_time(out.lost_from, it.lost_from)
            fill_time(out.lost_until, it.at)
            fill_time(out.accepted_at, it.at)
            return


def _finished_by(record: Record | None, time: int) -> bool:
    return record is not None and record.result is not None and record.updated_at <= time
