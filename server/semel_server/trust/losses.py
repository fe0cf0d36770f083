"""Finds out, with no I/O, whether a store lacks writes that it once had."""

from collections.abc import Iterable

from msgspec.structs import replace

from semel_server.core.limits import FOREVER
from semel_server.stores.base import IDENTITY, INCARNATION, Mark
from semel_server.trust.marks import first_kept_writer
from semel_server.trust.notes import Finding, Lineage, LossKind, Standing
from semel_server.trust.state import Observation, Setup, Trust
from semel_server.trust.witness import Testimony, digest

# How many of its branches and addresses, and of its clones' branches, a store remembers.
_REMEMBERED = 8
_REMEMBERED_CLONES = 32


def branch_of(setup: Setup, seen: Observation) -> str:
    """The name of the store's current branch: a digest of its identity and incarnation."""
    return digest(seen.notes[IDENTITY], seen.notes[INCARNATION], setup.host)


def unforgiven(testimonies: Iterable[Testimony], standing: Standing) -> set[Mark]:
    """The marks that the store must hold. An acceptance forgives those that came before it."""
    accepted_at, first_kept = standing.accepted_at, first_kept_writer(standing.generation)
    return {
        mark
        for testimony in testimonies
        for mark in testimony.marks
        if mark.writer >= first_kept
        and (testimony.accepted_at >= accepted_at or mark.at > accepted_at)
    }


def own_testimonies(setup: Setup, trust: Trust, seen: Observation) -> list[Testimony]:
    """The testimonies that are about this store, and not about a clone of it."""
    lineage = seen.lineage
    own = {"", branch_of(setup, seen), *lineage.branches}
    has_moved = setup.address not in lineage.addresses

    def is_own(testimony: Testimony) -> bool:
        if testimony.branch in own:
            return True
        # The store never was on that branch. If the store is a backup, the branch came after it.
        if trust.witnessed or testimony.branch in lineage.clones:
            return False
        return has_moved or testimony.address in lineage.addresses

    return list(filter(is_own, seen.heard.testimonies)) if seen.heard else []


def find_missing(
    trust: Trust, seen: Observation, testimonies: list[Testimony], now: int
) -> tuple[Finding | None, tuple[Testimony, ...]]:
    """The loss that the marks show, if any, and the server's own evidence of it."""
    if not seen.lacking:
        return None, ()
    gone = Testimony(sorted(seen.lacking.intersection(seen.held)), trust.standing.accepted_at)
    evidence = tuple(
        it for it in (*trust.lost, gone) if seen.lacking & unforgiven([it], seen.standing)
    )
    missing = seen.lacking & unforgiven([*evidence, *testimonies], seen.standing)
    if not missing:
        return None, ()
    times = [mark.at for mark in missing]
    finding = Finding(
        LossKind.LOST_WRITES if evidence else LossKind.BEHIND_WITNESS,
        now,
        trust.identity,
        trust.copies.name,
        trust.incarnation,
        # Only marks from before the first missing one: the rest may have been left since.
        lost_from=max([mark.at for mark in seen.latest or () if mark.at < min(times)], default=0),
        last_lost=max(times),
        branch=trust.copies.branch,
    )
    return finding, evidence


def find_replaced(setup: Setup, trust: Trust, seen: Observation, now: int) -> Finding | None:
    """A finding, if the server or the witness knew another store at this address."""
    if trust.replaced:
        return Finding(LossKind.REPLACED, now, trust.replaced, branch=trust.copies.branch)
    resident, standing = seen.heard and seen.heard.resident, seen.standing
    if trust.copies.branch or not resident:
        return None
    if resident.identity in (trust.identity, standing.cloned_from, *standing.replaces):
        return None
    # Two deployments may reach different stores by one address, as through a pooler on localhost.
    if setup.address in seen.lineage.addresses and trust.identity not in resident.replaces:
        return None
    return Finding(LossKind.REPLACED, now, resident.identity, branch=resident.branch)


def extended_lineage(setup: Setup, seen: Observation, now: int) -> Lineage:
    """The lineage of a store that has just been found whole."""
    lineage, branch = seen.lineage, branch_of(setup, seen)
    if branch not in lineage.branches:
        past = [(name, min(left_at, now)) for name, left_at in lineage.branches.items()]
        lineage = replace(lineage, branches=dict([*past, (branch, FOREVER)][-_REMEMBERED:]))
    if setup.address not in lineage.addresses:
        lineage = replace(lineage, addresses=(*lineage.addresses, setup.address)[-_REMEMBERED:])
    heard = {testimony.branch for testimony in seen.heard.testimonies} if seen.heard else set()
    if clones := heard.difference([""], lineage.branches, lineage.clones):
        lineage = replace(lineage, clones=(*lineage.clones, *sorted(clones))[-_REMEMBERED_CLONES:])
    return lineage
