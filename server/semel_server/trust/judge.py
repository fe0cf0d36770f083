"""Whether a store may be trusted, and what its time is, as one pure function."""

from msgspec.structs import replace

from semel_server.core.limits import FOREVER, SECOND
from semel_server.stores.base import IDENTITY, INCARNATION, INSTANCE, Mark
from semel_server.trust import losses
from semel_server.trust.clock import review_clock
from semel_server.trust.marks import generation_of
from semel_server.trust.notes import Finding, LossKind, Note, Presence, Standing, voids_in
from semel_server.trust.state import CopyAccess, Judgement, Observation, Outage, Setup, Trust
from semel_server.trust.witness import Testimony, latest_voids

DISPLACED = "the store was emptied or replaced since this server started"


def judge(setup: Setup, trust: Trust, seen: Observation | Outage) -> Judgement:
    """What a server knows after one more look at its store, and the notes that it must change."""
    if isinstance(seen, Outage):
        return Judgement(_during_outage(trust, seen), {})
    known, trust = trust.identity, _identify(setup, trust, seen)
    if trust.identity != known:
        seen = replace(seen, held=[])  # those marks were left in another store
    standing, reading = seen.standing, seen.time.reading
    if trust.replaced and setup.stops_on_loss:
        found = losses.find_replaced(setup, trust, seen, reading.shown + standing.clock.skew)
        notes = _changed(seen, standing=_with_finding(standing, found))
        trust = replace(trust, finding=found, grants=False, writes_copies=False)
        return Judgement(trust, notes, DISPLACED)

    clock, shared = review_clock(trust.clock, seen.time, setup.timings.clock_step)
    now = clock.at(reading.received)
    trust = _follow_incarnation(setup, replace(trust, clock=clock), seen)

    testimonies = losses.own_testimonies(setup, trust, seen)
    missing, evidence = losses.find_missing(trust, seen, testimonies, now)
    wanted = _with_finding(standing, losses.find_replaced(setup, trust, seen, now) or missing)
    whole = wanted.finding is None
    witnessed = whole and (trust.witnessed or seen.heard is not None)
    lineage = seen.lineage
    if witnessed or (whole and not setup.has_witness):
        lineage = losses.extended_lineage(setup, seen, now)

    awaits_witness = not witnessed and reading.received < trust.witness_due_at
    settled = standing.settled == trust.incarnation
    if whole and not awaits_witness and (settled or reading.received >= trust.settles_at):
        wanted = _aged(setup, replace(wanted, settled=trust.incarnation), seen, now)
    trusted = whole and settled and not awaits_witness
    trust = replace(
        trust,
        standing=standing if not trust.replaced else trust.standing,
        finding=wanted.finding,
        lost=evidence,
        grants=(trusted or not setup.stops_on_loss) and reading.received >= trust.opens_at,
        has_granted=trust.has_granted or trusted,
        witnessed=witnessed,
        copies=_copy_access(setup, trust, seen, wanted.finding, witnessed),
        writes_copies=trusted and witnessed,
        voids=latest_voids(voids_in(seen.notes), testimonies, trust.voids),
    )

    trust, presence = _be_present(setup, trust, seen, shared.skew != standing.clock.skew)
    voids = {name: str(t) for name, t in trust.voids.items() if seen.notes.get(name) != str(t)}
    notes = _changed(
        seen, presence=presence, standing=replace(wanted, clock=shared), lineage=lineage
    )
    stepped = clock.step(reading, clock.skew, setup.timings.clock_step)
    unusable = clock.jump.summary if clock.jump else "its clock stepped" if stepped else ""
    return Judgement(trust, notes | voids, unusable)


def testimony_of(setup: Setup, trust: Trust, marks: list[Mark]) -> Testimony | None:
    """The server's report for the witness, or None until the witness has been heard."""
    if trust.finding or not (trust.witnessed and trust.copies.branch):
        return None
    copies, standing = trust.copies, trust.standing
    return Testimony(
        marks,
        standing.accepted_at,
        voids=trust.voids,
        identity=trust.identity,
        replaces=standing.replaces,
        address=setup.address,
        branch=copies.branch,
        copies=copies.name,
        branches=copies.branches,
        at=trust.clock.at(trust.seen_at),
    )


def _identify(setup: Setup, trust: Trust, seen: Observation) -> Trust:
    """Decide which store the server is working on, when the store's identity may have changed.

    It takes up another store only if it granted nothing from its own, or an operator has said so.
    """
    identity, standing, replaced = seen.notes[IDENTITY], seen.standing, trust.replaced
    if identity == trust.identity and not replaced:
        return trust
    if identity != trust.identity and trust.has_granted and not _was_renamed(trust, seen):
        replaced = trust.identity
    accepted = replaced in standing.replaces and standing.accepted_at > trust.standing.accepted_at
    if accepted or identity == replaced:
        replaced = ""
    if identity == trust.identity or (replaced and setup.stops_on_loss):
        return replace(trust, replaced=replaced)
    now = seen.time.reading.received
    # An SQLite file may have been overwritten in place while no server had it open.
    may_have_changed = standing.settled != seen.notes[INCARNATION] or seen.opened.alone
    return Trust(
        trust.clock,
        identity,
        standing=Standing() if replaced else standing,
        replaced=replaced,
        voids=trust.voids,
        witness_due_at=now + setup.timings.witness_wait * (setup.has_witness and may_have_changed),
        # A server that started while the store was down let calls in only for Redis's replays,
        # before their routes could be confirmed.
        opens_at=now + setup.timings.heartbeat * trust.started_down,
    )


def _was_renamed(trust: Trust, seen: Observation) -> bool:
    """Whether `recover --as-new-store` or an import gave this very store another identity."""
    taken_for_a_clone = trust.finding is not None and trust.finding.kind is LossKind.BEHIND_WITNESS
    in_place = seen.notes[INCARNATION] == trust.incarnation
    return seen.standing.cloned_from == trust.identity and (in_place or taken_for_a_clone)


def _follow_incarnation(setup: Setup, trust: Trust, seen: Observation) -> Trust:
    """When the store may have gone back, start the wait in which every server checks it."""
    timings, now, incarnation = setup.timings, seen.time.reading.received, seen.notes[INCARNATION]
    same = incarnation == trust.incarnation
    gap, alone_for = now - trust.seen_at, 0.0
    if seen.presence.lone_server == setup.server and gap < timings.settling:
        # Only time in which another server could have reached the store counts.
        alone_for = trust.alone_for + min(gap, 2 * timings.heartbeat) * same
    settles_at = trust.settles_at
    if not same or seen.standing.accepted_at > trust.standing.accepted_at:
        settles_at = now + (timings.settling_when_new if seen.opened.created else timings.settling)
    if seen.opened.alone or alone_for >= timings.settling:
        settles_at = now
    return replace(
        trust,
        incarnation=incarnation,
        seen_at=now,
        witnessed=trust.witnessed and same,
        settles_at=settles_at,
        alone_for=alone_for,
    )


def _be_present(
    setup: Setup, trust: Trust, seen: Observation, changes_skew: bool
) -> tuple[Trust, Presence]:
    """Update the presence note: claim to be the only server, or contest another's claim.

    It also notes the time when that is due.
    """
    presence, timings, clock = seen.presence, setup.timings, trust.clock
    # An unsettled store is the occasion to find out whether the others have gone.
    asks_again = not presence.lone_server and seen.standing.settled != trust.incarnation
    if not trust.claimed_alone or (asks_again and trust.claimed_alone != trust.incarnation):
        trust = replace(trust, claimed_alone=trust.incarnation)
        presence = replace(presence, lone_server=setup.server)
    elif presence.lone_server != setup.server:
        presence = replace(presence, lone_server="")
    # A server that has only just started may be on a stepped clock, and must not vouch for it.
    seasoned = trust.seen_at - clock.first_read >= timings.settling
    now = clock.at(trust.seen_at)
    if changes_skew or (seasoned and abs(now - presence.time) > timings.presence * SECOND):
        presence = replace(presence, time=now)
    return trust, presence


def _copy_access(
    setup: Setup, trust: Trust, seen: Observation, finding: Finding | None, witnessed: bool
) -> CopyAccess:
    """Decide which of the copies in Redis the server may replay."""
    branch, branches = losses.branch_of(setup, seen), seen.lineage.branches
    if witnessed and branch in branches:
        name = trust.identity + seen.notes.get(INSTANCE, "")
        return CopyAccess(name, branches | {branch: FOREVER}, branch)
    if finding is None:
        return trust.copies
    if finding.kind is LossKind.LOST_WRITES and finding.incarnation == trust.incarnation:
        # A server that made the lost writes says that this is their store, and no clone.
        inherited = CopyAccess(
            finding.copies, branches | {finding.branch: FOREVER}, trust.copies.branch
        )
        return trust.copies if trust.copies.name else inherited
    keeps = trust.copies.branch and finding.kind is not LossKind.BEHIND_WITNESS
    return trust.copies if keeps else CopyAccess(branch=trust.copies.branch)


def _during_outage(trust: Trust, seen: Outage) -> Trust:
    """Update the server's trust while the store does not answer.

    Only the witness can then say which copies are void, and whose may be replayed.
    """
    if seen.gone and trust.has_granted:
        gone = Finding(LossKind.REPLACED, trust.clock.at(seen.at), trust.identity)
        trust = replace(trust, finding=trust.finding or gone, grants=False, writes_copies=False)
    if seen.heard:
        trust = replace(trust, voids=latest_voids(trust.voids, seen.heard.testimonies))
    if trust.identity:
        return trust
    resident = seen.heard.resident if seen.heard and seen.heard.reached_from_here else None
    copies = CopyAccess(resident.copies, resident.branches) if resident else CopyAccess()
    return replace(trust, copies=copies, started_down=True)


def _with_finding(standing: Standing, found: Finding | None) -> Standing:
    return (
        replace(standing, finding=found) if found and found.outranks(standing.finding) else standing
    )


def _aged(setup: Setup, standing: Standing, seen: Observation, now: int) -> Standing:
    """Start a new generation of writers when one is due.

    A generation without a mark goes on, so that the store's last mark is never deleted.
    """
    age = now - standing.generation_began
    if abs(age) < setup.timings.generation * SECOND:
        return standing
    marked = any(generation_of(mark) == standing.generation for mark in seen.held)
    generation = standing.generation + (age > 0 and marked and standing.generation_began > 0)
    return replace(standing, generation=generation, generation_began=now)


def _changed(seen: Observation, **wanted: Note) -> dict[str, str]:
    """The text of each of the notes that differs from the one that was seen."""
    return {
        name: it.as_note(seen.notes) for name, it in wanted.items() if it != getattr(seen, name)
    }
