"""One round of decisions: read what must be read, apply the rules, commit in one statement."""

from collections import OrderedDict

from msgspec import Struct

from semel_server.core import codec, rules
from semel_server.core.commands import Abandon, Answer, Claim, Finish, Renew, Verdict
from semel_server.core.errors import StoreError
from semel_server.core.record import Record, Status
from semel_server.engine.step import Outcome, Step
from semel_server.engine.store_link import StoreLink
from semel_server.stores.base import Write

MAX_HINTS = 20_000
_OWNERS_COMMANDS = (Finish, Abandon, Renew)
_STARTED = Status.STARTED

# These are wrong if the store has lost the key's later writes.
_NEED_TRUST = frozenset(
    [
        Verdict.MISS,
        Verdict.RETRY,
        Verdict.TAKEOVER,
        Verdict.RESENT,
        Verdict.LEASE_LOST,
        Verdict.WITHDRAWN,
        Verdict.RECONCILED,
    ]
)

# By id: the write, the record in it, and the outcomes that hold if it commits.
_Plans = dict[bytes, tuple[Write, Record, list[Outcome]]]


class Slot(Struct, gc=False):
    """The steps queued for one key. They apply in order and cost at most one write."""

    id: bytes
    steps: list[Step]
    # A guess about the key has failed, or it has lost a race.
    must_read: bool = False
    races_lost: int = 0
    # Set by a round that decided the steps for good.
    outcomes: list[Outcome] | None = None
    # The record that the round committed, if any.
    written: Record | None = None


class Decider:
    """Guesses a key's record where it can, to save a read.

    A Claim guesses that its key is new, and an owner's call that the record is the one granted
    here. A guess counts only if it leads to a write, whose version guard then proves it.
    """

    def __init__(self, link: StoreLink) -> None:
        self._link = link
        self._hints: OrderedDict[bytes, tuple[int, Record]] = OrderedDict()
        # A store that can be read but not written still has replays to give.
        self._writes_fail = False

    async def run(self, slots: list[Slot]) -> None:
        """Give outcomes to slots, which are sorted by id. Any left without must go again."""
        link = self._link
        if link.finding and not link.up and (refusal := link.view.refusal):
            for slot in slots:
                slot.outcomes = [refusal] * len(slot.steps)
            return
        view, now = link.view, link.now()
        planned: _Plans = {}
        unknown = [slot for slot in slots if not self._guess(slot, now, planned)]
        if unknown:
            await self._read(unknown, planned)
        # A grant that was planned under one view must not be proved by the next.
        if not planned or link.view is not view:
            return
        writers = [slot for slot in slots if slot.id in planned]
        try:
            version, lost = await self._link.write([planned[slot.id][0] for slot in writers], now)
        except StoreError:
            self._writes_fail = True
            raise
        self._writes_fail = False
        hints = self._hints
        for slot in writers:
            if slot.id in lost:
                slot.must_read = True
                slot.races_lost += 1
                continue
            _, record, answers = planned[slot.id]
            # An answer that a later step has outdated gets no version, so its waiter wakes.
            for answer in answers:
                if type(answer) is Answer and answer.record is record:
                    answer.version = version
            slot.outcomes, slot.written = answers, record
            if record.status is _STARTED and record.checkpoint is None:
                hints[slot.id] = version, record
            else:
                hints.pop(slot.id, None)
        while len(hints) > MAX_HINTS:
            hints.popitem(last=False)

    def _guess(self, slot: Slot, now: int, planned: _Plans) -> bool:
        if slot.must_read or self._writes_fail:
            return False
        first = slot.steps[0].command
        hint = self._hints.get(slot.id)
        if hint is None:
            if type(first) is not Claim:
                return False
            self._plan(slot, 0, None, now, planned)
        else:
            # Whether a lease has lapsed is judged only by a time that the store has just given.
            for step in slot.steps:
                if type(step.command) not in _OWNERS_COMMANDS:
                    return False
            del self._hints[slot.id]
            self._plan(slot, *hint, now, planned)
        return slot.id in planned

    async def _read(self, slots: list[Slot], planned: _Plans) -> None:
        now, rows, cut = await self._link.read([slot.id for slot in slots])
        last = max(rows) if cut else None
        for slot in slots:
            if last is not None and slot.id > last:
                slot.must_read = True
                continue
            version, body = rows.get(slot.id, (0, b""))
            record = codec.decode_record(slot.id, body) if version else None
            if version and record is None:
                slot.outcomes = [codec.why_unreadable(body)] * len(slot.steps)
                continue
            answers = self._plan(slot, version, record, now, planned)
            if slot.id not in planned:
                for answer in answers:
                    if isinstance(answer, Answer):
                        answer.version = version
                slot.outcomes = answers

    def _plan(
        self,
        slot: Slot,
        version: int,
        record: Record | None,
        now: int,
        planned: _Plans,
    ) -> list[Outcome]:
        answers: list[Outcome] = []
        changed = None
        refusal = self._link.view.refusal
        for step in slot.steps:
            new, answer = rules.decide(record, step.command, now, self._link.serving_since)
            if refusal and (answer.verdict in _NEED_TRUST or answer.record is None):
                answers.append(refusal)
                continue
            if new is not None:
                record = changed = new
            answers.append(answer)
        if changed is not None:
            planned[slot.id] = write_of(slot.id, version, changed), changed, answers
        return answers


def write_of(record_id: bytes, expected: int, record: Record) -> Write:
    body = codec.encode(record_id, record)
    return Write(record_id, expected, body, rules.reap_at(record), rules.is_open(record))
