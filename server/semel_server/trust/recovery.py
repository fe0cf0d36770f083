"""What `semel recover` and `doctor` read in a store, and what an operator's decision changes."""

import asyncio
from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, json
from msgspec.structs import replace

from semel_server.core.errors import StoreError
from semel_server.stores.base import IDENTITY, STANDING, Store
from semel_server.trust.judge import judge
from semel_server.trust.losses import own_testimonies
from semel_server.trust.notes import CLOSED, Finding, Lineage, LossKind, SharedClock, Standing
from semel_server.trust.observe import Lookout
from semel_server.trust.witness import Testimony

# The prefix of a decision's note, whose name ends in the decision's time.
_RECOVERY = "recovery/"
_RENAMING = "`semel recover --as-new-store` has not finished; if it was stopped, run it again"


class Choice(StrEnum):
    ACCEPT_LOSS = "accept-loss"
    AS_NEW_STORE = "as-new-store"
    ACCEPT_CLOCK = "accept-clock"


class Recovery(Struct, frozen=True):
    """An operator's decision, as the store keeps it."""

    at: int
    choice: Choice
    who: str
    reason: str
    # What it was about.
    summary: str
    # For a loss: whatever was written up to this time was kept. 0 if nothing is known to be.
    lost_from: int = 0


class StoreReport(NamedTuple):
    """A store's lost writes, its clock's state, and operators' past decisions about them."""

    finding: Finding | None
    clock: SharedClock
    recoveries: list[Recovery]


def recoveries_in(notes: Mapping[str, str]) -> list[Recovery]:
    """The operators' decisions that a store's notes hold, oldest first."""
    return [json.decode(notes[n], type=Recovery) for n in sorted(notes) if n.startswith(_RECOVERY)]


async def inspect(lookout: Lookout) -> StoreReport:
    """Report what servers have noted, and what a new one would find. It changes nothing."""
    trust = lookout.first_trust()
    seen = await lookout.observe(trust)
    past = recoveries_in(seen.notes)
    return StoreReport(judge(lookout.setup, trust, seen).trust.finding, seen.standing.clock, past)


async def testimonies_about(lookout: Lookout, finding: Finding) -> list[Testimony]:
    """What the witness has from the servers of the store that had the writes."""
    trust = lookout.first_trust()
    seen = await lookout.observe(trust)
    heard = lookout.witness and await lookout.witness.hear(finding.identity)
    if not (heard and seen.heard):
        raise StoreError("Redis does not answer")
    if finding.identity == seen.notes[IDENTITY]:
        return own_testimonies(lookout.setup, trust, seen)
    return [it for it in heard.testimonies if it.branch in ("", finding.branch)]


async def is_served_elsewhere(lookout: Lookout, finding: Finding) -> bool:
    """Whether servers still use the store that had the writes, so this one does not replace it."""
    before = await testimonies_about(lookout, finding)
    await asyncio.sleep(2 * lookout.setup.timings.heartbeat)
    return any(it not in before for it in await testimonies_about(lookout, finding))


async def accept_loss(store: Store, finding: Finding, who: str, reason: str) -> None:
    await _keep(store, Choice.ACCEPT_LOSS, who, reason, finding.summary, finding.lost_from)

    def accept(standing: Standing, now: int) -> Standing:
        found = [finding, standing.finding]
        replaced = {it.identity for it in found if it and it.kind is LossKind.REPLACED}
        standing = replace(standing, replaces=tuple(sorted(replaced.union(standing.replaces))))
        return _accepted(standing, max(now, finding.last_lost))

    await _change_standing(store, accept)


async def make_new_store(
    lookout: Lookout,
    who: str,
    reason: str,
    renamed: Callable[[Mapping[str, str], str, str], dict[str, str]],
) -> None:
    """Give the store an identity of its own.

    `renamed` takes the notes, the old identity and the new one, and gives the notes to change.
    """
    store = lookout.store
    _, notes = await store.notes()
    old, new = notes[IDENTITY], lookout.machine.random_bytes(16).hex()
    await _keep(store, Choice.AS_NEW_STORE, who, reason, f"the store's identity was {old}")
    # A server that started now would find some notes changed and others not.
    closed = notes.get(CLOSED, "")
    await set_note(store, CLOSED, closed or _RENAMING)
    # This comes first, so that the store's servers take the change of identity for what it is.
    await _change_standing(store, lambda standing, _: replace(standing, cloned_from=old))
    # The store belongs at this address, whichever other store the witness knows there.
    lineage = Lineage(addresses=(lookout.setup.address,)).as_note({})
    for name, value in (renamed(notes, old, new) | {Lineage.NAME: lineage, IDENTITY: new}).items():
        await set_note(store, name, value)
    await _change_standing(store, _accepted)
    await set_note(store, CLOSED, "" if closed == _RENAMING else closed)


async def accept_clock(store: Store, clock: SharedClock, who: str, reason: str) -> None:
    await _keep(store, Choice.ACCEPT_CLOCK, who, reason, clock.summary)

    def accept(standing: Standing, now: int) -> Standing:
        accepted_at = max(now, standing.clock.accepted_at + 1)
        return replace(standing, clock=SharedClock(accepted_at=accepted_at))

    await _change_standing(store, accept)


async def set_note(store: Store, name: str, value: str) -> None:
    """Set a note, whatever it holds now."""
    while not await store.put_note(name, value, (await store.notes())[1].get(name)):
        pass


def _accepted(standing: Standing, now: int) -> Standing:
    """The standing after an operator has accepted a loss.

    The store settles again, so that every server has dropped its evidence before it grants.
    """
    accepted_at = max(now, standing.accepted_at) + 1
    return replace(standing, settled="", finding=None, accepted_at=accepted_at)


async def _keep(
    store: Store, choice: Choice, who: str, reason: str, summary: str, lost_from: int = 0
) -> None:
    """Store an operator's decision. Call it first, so that none takes effect without a record."""
    now, _ = await store.notes()
    recovery = Recovery(now, choice, who, reason, summary, lost_from)
    await store.put_note(f"{_RECOVERY}{now}", json.encode(recovery).decode(), None)


async def _change_standing(store: Store, change: Callable[[Standing, int], Standing]) -> None:
    while True:
        now, notes = await store.notes()
        standing = Standing.from_notes(notes)
        changed = change(standing, now + standing.clock.skew)
        if await store.put_note(STANDING, changed.as_note(notes), notes.get(STANDING)):
            return
