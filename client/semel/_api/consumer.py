"""`consume`: runs a handler once for each message in a batch from a broker."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Literal, Required, TypeVar, Unpack

from semel import errors
from semel._api.decorator import check_callback
from semel._attempt.commits.pending import Pending
from semel._attempt.ending import NEVER_STARTED, Ending
from semel._attempt.lifecycle import Lifecycle
from semel._attempt.observing import ObservingAttempt, new_attempt, unnamed_attempt
from semel._attempt.options import AttemptOptions, WorkOptions
from semel._attempt.reconciled import NOTHING_HAPPENED
from semel._transport import wire
from semel._transport.call import TRY_SECONDS, Call
from semel._transport.session import BaseClient
from semel._transport.sync_async import Driver
from semel._values.keys import Key, key_text, require_scope
from semel._values.payload import message_identifier

M = TypeVar("M")

Status = Literal[
    "done",
    "duplicate",
    "expired",
    "unrecorded",
    "rejected",
    "failed",
    "in_progress",
    "unavailable",
    "not_started",
    "uncommitted",
    "held",
    "mismatch",
    "invalid",
]
Action = Literal["ack", "redeliver", "dead_letter"]

_ACTIONS: dict[Status, Action] = {
    "done": "ack",
    "duplicate": "ack",
    "unrecorded": "ack",
    "failed": "redeliver",
    "in_progress": "redeliver",
    "unavailable": "redeliver",
    "not_started": "redeliver",
    "uncommitted": "redeliver",
    "expired": "dead_letter",  # A tombstone does not say whether the handler ever succeeded.
    "rejected": "dead_letter",
    "held": "dead_letter",
    "mismatch": "dead_letter",
    "invalid": "dead_letter",
}
_REFUSALS: dict[type, Status] = {
    errors.ExpiredError: "expired",
    errors.InProgressError: "in_progress",
    errors.OutcomeUnknownError: "held",
    errors.MismatchError: "mismatch",
    errors.InvalidArgumentError: "invalid",
}


@dataclass(frozen=True)
class Delivery(Generic[M]):
    """The outcome of one consumed message, and whether to acknowledge it."""

    message: M
    status: Status
    error: Exception | None = None

    @property
    def action(self) -> Action:
        """What to tell the broker."""
        return _ACTIONS[self.status]


class ConsumerOptions(WorkOptions, total=False):
    """The keyword arguments of `consume`."""

    key: Required[Callable[[Any], Key]]
    on_unknown: Required[Literal["retry", "hold"]]
    scope: Required[Key | Callable[[Any], Key]]
    payload: Callable[[Any], object]
    ordered: bool
    adopt: Callable[[Any], Any]


class _MessageSlot(Generic[M]):
    """One message's attempt, Claim and outcome while its batch is being handled."""

    attempt: Lifecycle
    is_first = False  # It needs a Claim: no earlier message in the batch has its key.
    claim: Call[None] | None = None
    first: "_MessageSlot[M] | None" = None  # An earlier message in the batch with the same key.

    def __init__(self, message: M) -> None:
        self.delivery = Delivery(message, "not_started")

    @property
    def pending(self) -> Pending | None:
        """The pending commit that must succeed before this message is acknowledged, if any."""
        return (self.first or self).attempt.pending if self.delivery.action == "ack" else None

    def mark(self, status: Status, error: Exception | None = None) -> None:
        self.delivery = replace(self.delivery, status=status, error=error)


class Consumer(Generic[M]):
    """Runs one call of `consume`: claims the keys, runs the handler and records each ending."""

    def __init__(
        self,
        client: BaseClient,
        driver: Driver,
        operation: str,
        handler: Callable[[M], object],
        *,
        key: Callable[[M], Key],
        on_unknown: Literal["retry", "hold"],
        scope: Key | Callable[[M], Key] | None = None,
        payload: Callable[[M], object] | None = None,
        ordered: bool = False,
        adopt: Callable[[M], Any] | None = None,
        **shared: Unpack[WorkOptions],
    ) -> None:
        # Checked now, or one bad option would make every message look invalid.
        scope = require_scope(scope)
        if on_unknown not in ("retry", "hold"):
            raise TypeError('on_unknown must be "retry" or "hold"')
        if not (callable(key) and (payload is None or callable(payload))):
            raise TypeError("key= and payload= must be functions of the message")
        if adopt is not None:
            check_callback(driver, "adopt", adopt)
        self._options = AttemptOptions(operation, on_unknown, **shared)
        if not callable(scope):
            self._options.fixed_scope(scope)
        self._client = client
        self._session = client._session()
        self._transport = self._session.transport
        self._driver = driver
        self._handler = handler
        self._key = key
        self._scope = scope
        self._identify = message_identifier(handler, payload)
        self._ordered = ordered
        self._adopt = adopt
        # Under "hold" a crash holds every claimed key, so each message is claimed only in its turn.
        self._in_turn = on_unknown == "hold" and self._options.enforce
        self._unsent: tuple[Lifecycle, Ending] | None = None
        self._outage: Exception | None = None
        # The messages that are still worth a Claim in spite of the outage.
        self._reachable: set[_MessageSlot[M]] = set()

    async def consume(self, messages: Iterable[M]) -> list[Delivery[M]]:
        firsts: dict[tuple[str, str], _MessageSlot[M]] = {}
        slots = [self._prepare(message, firsts) for message in messages]
        try:
            if not self._in_turn:
                await self._claim(list(firsts.values()))
            for slot in slots:
                if self._in_turn and slot.is_first:
                    await self._claim_in_turn(slot, slots)
                await self._handle(slot)
                if not self._in_turn:
                    self._send([])  # The ending leaves while the next message is handled.
                if self._ordered and slot.delivery.action == "redeliver":
                    break
        finally:
            self._send([])
            for slot in firsts.values():
                self._release(slot)
        for slot in firsts.values():
            if (error := await slot.attempt.recorded()) and slot.delivery.status == "done":
                slot.mark("unrecorded", error)
        return _DeliveryReport(slots, self._ordered).deliveries()

    def _prepare(
        self, message: M, firsts: dict[tuple[str, str], _MessageSlot[M]]
    ) -> _MessageSlot[M]:
        slot = _MessageSlot(message)
        try:
            attempt = slot.attempt = self._attempt(message)
        except Exception as error:
            slot.mark("invalid", error)
            return slot
        if not isinstance(attempt, ObservingAttempt):
            first = firsts.setdefault((attempt.scope, attempt.key), slot)
            slot.is_first = first is slot
            slot.first = None if slot.is_first else first
        return slot

    def _attempt(self, message: M) -> Lifecycle:
        options = self._options
        try:
            scope = options.scope(self._scope(message) if callable(self._scope) else self._scope)
            key = key_text("key", self._key(message))
            fingerprints = self._identify(message)
            labels = options.labels_for(message)
        except Exception as error:
            return unnamed_attempt(self._client, self._driver, options, error)
        attempt = new_attempt(self._client, self._driver, options, scope, key, fingerprints)
        attempt.labels = labels
        return attempt

    async def _claim(self, slots: list[_MessageSlot[M]]) -> None:
        for slot in slots:
            try:
                slot.claim = slot.attempt.claim_call()
                if slot.claim is None:
                    slot.mark("duplicate")
            except Exception as error:
                slot.mark(_REFUSALS.get(type(error), "invalid"), error)
        self._send([slot.claim for slot in slots if slot.claim])
        for slot in slots:
            await self._read_claim(slot)

    async def _claim_in_turn(self, slot: _MessageSlot[M], batch: list[_MessageSlot[M]]) -> None:
        # Without this, each message would wait out its own timeout.
        if self._outage is not None and slot not in self._reachable:
            return slot.mark("unavailable", self._outage)
        previous = self._unsent
        await self._claim([slot])
        if slot.delivery.status == "unavailable":
            gives_up = self._ordered or self._outage is not None
            self._reachable = set() if gives_up else await self._still_reachable(batch)
            self._outage = slot.delivery.error
            if not self._reachable:
                return
        if previous is not None:
            await previous[0].recorded()  # A crash in the next handler must not put it in doubt.

    async def _still_reachable(self, batch: list[_MessageSlot[M]]) -> set[_MessageSlot[M]]:
        """The waiting messages whose keys can be looked up, as when only one shard is down."""
        seconds = min(self._session.timeout, TRY_SECONDS)
        lookups = {}
        for slot in batch:
            if slot.is_first and slot.delivery.status == "not_started":
                attempt = slot.attempt
                with suppress(errors.InvalidArgumentError):  # The key or the scope is too long.
                    request = wire.lookup_request(attempt.namespace, attempt.scope, attempt.key)
                    lookups[slot] = Call("lookup", request, wire.read_nothing, seconds)
        self._transport.start(list(lookups.values()))
        for lookup in lookups.values():
            await self._driver.wait(self._transport, lookup)
        return {slot for slot, lookup in lookups.items() if lookup.error is None}

    def _send(self, claims: list[Call[None]]) -> None:
        """Sends the last handler's ending and these Claims, in one request."""
        unsent, self._unsent = self._unsent, None
        if unsent is not None:
            unsent[0].end_later(unsent[1], claims)
        elif claims:
            self._transport.start(claims)

    async def _read_claim(self, slot: _MessageSlot[M]) -> None:
        if slot.claim is None:
            return
        await self._driver.wait(self._transport, slot.claim)
        claim, slot.claim = slot.claim, None
        try:
            slot.attempt.claimed(claim)
        except (errors.AuthError, errors.UnknownNamespaceError):
            raise
        except errors.SemelError as error:
            slot.mark(_REFUSALS.get(type(error), "unavailable"), error)
        if slot.attempt.replay is not None:
            slot.mark("rejected" if slot.attempt.replay.failed else "duplicate")

    async def _handle(self, slot: _MessageSlot[M]) -> None:
        if slot.delivery.status != "not_started":
            return
        attempt = slot.attempt
        if slot.first is not None:
            first = slot.first.delivery
            if attempt.fingerprints.matches(slot.first.attempt.fingerprints):
                slot.mark("duplicate" if first.status == "done" else first.status, first.error)
            elif slot.first.attempt.attempt and first.status != "mismatch":
                # Semel knows the key by the first one's payload.
                slot.mark("mismatch", errors.MismatchError(f"{attempt.name} has two payloads"))
            return
        if attempt.lease_lost:
            return
        if isinstance(attempt, ObservingAttempt):
            attempt.start()
        message = slot.delivery.message
        attempt.activate()
        try:
            is_new = True
            if self._adopt is not None:
                adopt = partial(self._adopt, message)
                found = await attempt.find_earlier(adopt, None, returns_none=True)
                is_new = found is NOTHING_HAPPENED
            if is_new:
                await attempt.perform(self._handler, message)
        except BaseException as error:
            ending = attempt.ending_for(error)
            self._unsent = attempt, ending
            if not isinstance(error, Exception):
                raise
            if ending.unbind and isinstance(error, errors.MismatchError):
                slot.mark("mismatch", error)  # The old system knows the key by another payload.
            else:
                slot.mark("rejected" if ending.finishes else "failed", error)
        else:
            self._unsent = attempt, Ending(None)
            slot.mark("done" if is_new else "duplicate")
        finally:
            attempt.deactivate()

    def _release(self, slot: _MessageSlot[M]) -> None:
        if slot.claim is not None:
            slot.attempt.abandon(slot.claim)
        elif slot.attempt.granted and not slot.attempt.ended:
            slot.attempt.end_later(NEVER_STARTED)


class _DeliveryReport(Generic[M]):
    """Builds a batch's deliveries, and updates in place those that await the caller's commit."""

    def __init__(self, slots: list[_MessageSlot[M]], ordered: bool) -> None:
        self._ordered = ordered
        self._outcomes = [(slot.delivery, slot.pending) for slot in slots]
        self._open = {held for _, held in self._outcomes if held and held.committed is None}
        self._given = self._as_it_stands()
        for held in self._open:
            held.listeners.append(partial(self._settled, held))

    def deliveries(self) -> list[Delivery[M]]:
        return list(self._given)

    def _as_it_stands(self) -> list[Delivery[M]]:
        deliveries = [
            Delivery(delivery.message, "uncommitted") if held and not held.committed else delivery
            for delivery, held in self._outcomes
        ]
        return _cut_at_first_gap(deliveries) if self._ordered else deliveries

    def _settled(self, held: Pending) -> None:
        self._open.discard(held)
        if not self._open:
            for given, now in zip(self._given, self._as_it_stands(), strict=True):
                vars(given).update(vars(now))


def _cut_at_first_gap(deliveries: list[Delivery[M]]) -> list[Delivery[M]]:
    """Marks every message after the first one to be redelivered as "not_started".

    Acknowledging an offset covers all before it, so no later message may be acknowledged.
    """
    for index, delivery in enumerate(deliveries):
        if delivery.action == "redeliver":
            rest = [Delivery(later.message, "not_started") for later in deliveries[index + 1 :]]
            return deliveries[: index + 1] + rest
    return deliveries
