"""What `semel recover` and `doctor` read in a store, and what an operator's decision changes."""

import secrets
from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, json
from msgspec.structs import replace

from semel_server.core.timings import Timings
from semel_server.engine.findings import Finding, Kind, SharedClock, Standing
from semel_server.engine.guard import Guard
from semel_server.engine.witness import Witness
from semel_server.stores.base import IDENTITY, STANDING, GoneError, Store

# A decision's note is this and its time.
_RECOVERY = "recovery/"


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


class Report(NamedTuple):
    finding: Finding | None
    clock: SharedClock
    recoveries: list[Recovery]


async def inspect(store: Store, witness: Witness | None, timings: Timings) -> Report:
    """What servers have noted, and what one that started now would find. It changes nothing."""
    now, notes = await store.notes()
    if IDENTITY not in notes:
        raise GoneError("the store has been emptied")
    standing = Standing.from_notes(notes)
    guard = Guard(store, witness, timings, follows_any_store=False)
    finding = (await guard.review(notes, standing, now + standing.clock.skew)).finding
    past = [json.decode(notes[n], type=Recovery) for n in sorted(notes) if n.startswith(_RECOVERY)]
    return Report(finding, standing.clock, past)


async def accept_loss(store: Store, finding: Finding, who: str, reason: str) -> None:
    await _keep(store, Choice.ACCEPT_LOSS, who, reason, finding.summary)

    def accept(standing: Standing, now: int) -> Standing:
        found = [finding, standing.finding]
        replaced = [it.identity for it in found if it and it.kind is Kind.REPLACED]
        return _accepted(standing, max(now, finding.last_lost), replaced)

    await _change_standing(store, accept)


async def make_new_store(
    store: Store,
    finding: Finding | None,
    who: str,
    reason: str,
    renamed: Callable[[Mapping[str, str], str, str], dict[str, str]],
) -> None:
    """Give the store an identity of its own.

    `renamed` takes the notes, the old identity and the new one, and gives the notes to change.
    """
    _, notes = await store.notes()
    old, new = notes[IDENTITY], secrets.token_hex(16)
    await _keep(store, Choice.AS_NEW_STORE, who, reason, f"the store's identity was {old}")
    # First, so that the clone's servers take the change of identity for what it is.
    await _change_standing(store, lambda standing, _: replace(standing, cloned_from=old))
    for name, value in (renamed(notes, old, new) | {IDENTITY: new}).items():
        await store.put_note(name, value, notes[name])
    # The original's servers must still stop if they are ever pointed at the clone.
    replaced = [finding.identity] if finding and finding.kind is not Kind.BEHIND_WITNESS else []
    await _change_standing(store, lambda standing, now: _accepted(standing, now, replaced))


async def accept_clock(store: Store, clock: SharedClock, who: str, reason: str) -> None:
    await _keep(store, Choice.ACCEPT_CLOCK, who, reason, clock.summary)

    def accept(standing: Standing, now: int) -> Standing:
        accepted_at = max(now, standing.clock.accepted_at + 1)
        return replace(standing, clock=SharedClock(accepted_at=accepted_at))

    await _change_standing(store, accept)


def _accepted(standing: Standing, now: int, replaced: list[str]) -> Standing:
    """The store settles again, which gives a clone time to see that its original is alive."""
    return replace(
        standing,
        settled="",
        finding=None,
        accepted_at=max(now, standing.accepted_at) + 1,
        replaces=tuple(sorted({*standing.replaces, *replaced})),
    )


async def _keep(store: Store, choice: Choice, who: str, reason: str, summary: str) -> None:
    """Before the decision takes effect, so that none does without its record."""
    now, _ = await store.notes()
    recovery = Recovery(now, choice, who, reason, summary)
    await store.put_note(f"{_RECOVERY}{now}", json.encode(recovery).decode(), None)


async def _change_standing(store: Store, change: Callable[[Standing, int], Standing]) -> None:
    while True:
        now, notes = await store.notes()
        standing = Standing.from_notes(notes)
        changed = change(standing, now + standing.clock.skew)
        if await store.put_note(STANDING, changed.as_note(notes), notes.get(STANDING)):
            return
