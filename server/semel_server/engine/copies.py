"""Copies of finished records in the Redis front, and when one may be believed."""

import asyncio
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from semel_server.core import codec, rules
from semel_server.core.commands import REPLACES_RESULT, Answer, Claim, Command, Lookup
from semel_server.core.limits import MIB, MILLISECOND, SECOND
from semel_server.core.record import Record, Status
from semel_server.engine.batcher import Batcher
from semel_server.engine.store_link import StoreLink
from semel_server.stores.redis.front import Entry, RedisFront

# A copy ends this long before its record's retention, in case two stores' clocks differ.
SKEW_MARGIN = 5 * SECOND
_KEYS_PER_CALL = 1000
_MAX_UNUSABLE = 10_000
# One call to Redis carries about this many bytes at most. While as many wait for it, a record that
# was only read is not copied: the store can be read faster than Redis takes large values.
_BYTES_PER_CALL = 2 * MIB


class Copies:
    """Answers retries from Redis for `Engine`, or with `home` for that region's `Forwarder`.

    `redacted_until` gives, for a namespace, the time before which its copies are void.

    A redaction overwrites the copy. That is not enough alone: Redis may be unreachable just then,
    or bring the old value back in a failover.
    """

    def __init__(
        self,
        front: RedisFront,
        link: StoreLink,
        home: str,
        redacted_until: Callable[[str], int],
    ) -> None:
        self._front = front
        self._link = link
        self._home = f"/{home}" if home else ""
        self._redacted_until = redacted_until
        self._reads = Batcher(front.get, _KEYS_PER_CALL)
        self._writes = Batcher(self._put, _KEYS_PER_CALL)
        # Ids whose copies were found unusable, and which a refill may therefore overwrite.
        self._unusable: set[bytes] = set()
        self._unsent_bytes = 0

    async def answer(self, commands: Sequence[Command]) -> dict[int, Answer]:
        """The answers that copies can give, by position."""
        asked = [i for i, command in enumerate(commands) if _only_reads_if_finished(command)]
        # An overdue server may not have heard that some copies are void, and its store can answer.
        if not (asked and self._front.up and self._link.trust.copies.name) or self._link.overdue:
            return {}
        prefix = self._prefix()
        keys = [prefix + commands[i].id for i in asked]
        values = await self._reads.submit(keys)
        now = self._link.now()
        answers = {}
        for i, key, value in zip(asked, keys, values, strict=True):
            if value and (copy := self._believe(commands[i], key, value, now)):
                _, answer = rules.decide(copy.record, commands[i], now)
                answer.copied_at = copy.copied_at
                answers[i] = answer
        return answers

    def keep(self, answered: Sequence[tuple[Command, Answer]]) -> asyncio.Future[list[None]] | None:
        """Start copying the finished records among committed answers, if there are any."""
        if not (self._front.up and self._link.trust.writes_copies):
            return None
        prefix, branch = self._prefix(), self._link.trust.copies.branch
        entries: dict[bytes, Entry] = {}
        unsent = self._unsent_bytes
        for command, answer in answered:
            record = answer.record
            if record is None or record.status is not Status.FINISHED:
                continue
            if unsent > _BYTES_PER_CALL and isinstance(command, (Claim, Lookup)):
                continue
            valid_until = min(answer.now + command.policy.cache, record.expires_at - SKEW_MARGIN)
            lifetime = (valid_until - answer.now) // MILLISECOND
            # A refill never replaces a good copy, which may be a redacted one.
            overwrite = answer.verdict in REPLACES_RESULT or command.id in self._unusable
            if overwrite or (lifetime > 0 and command.id not in entries):
                self._unusable.discard(command.id)
                key = prefix + command.id
                copy = codec.Copy(answer.now, valid_until, _without_secrets(record), True, branch)
                value = codec.encode(key, copy)
                unsent += len(value)
                entries[command.id] = Entry(key, value, max(lifetime, 1), overwrite)
        if not entries:
            return None
        self._unsent_bytes += sum([len(entry.value) for entry in entries.values()])
        return self._writes.submit(list(entries.values()))

    def _prefix(self) -> bytes:
        return f"semel:{self._link.trust.copies.name}{self._home}:".encode()

    def _believe(self, command: Command, key: bytes, value: bytes, now: int) -> codec.Copy | None:
        copy = codec.decode_copy(key, value)
        if (
            copy is not None
            and copy.record.status is Status.FINISHED
            and copy.can_answer(command)
            and now < copy.valid_until
            and self._link.trust.copies.admits(copy.branch, copy.copied_at)
            and copy.copied_at > self._redacted_until(command.policy.namespace)
        ):
            return copy
        if len(self._unusable) >= _MAX_UNUSABLE:
            self._unusable.clear()
        self._unusable.add(command.id)
        return None

    async def _put(self, entries: list[Entry]) -> list[None]:
        try:
            start = size = 0
            for end, entry in enumerate(entries, 1):
                size += len(entry.value)
                if size > _BYTES_PER_CALL or end == len(entries):
                    await self._front.put(entries[start:end])
                    start, size = end, 0
        finally:
            self._unsent_bytes -= sum([len(entry.value) for entry in entries])
        return []


def _only_reads_if_finished(command: Command) -> bool:
    """A caller that only observes runs the work again, which the store must count."""
    return not command.observed if isinstance(command, Claim) else isinstance(command, Lookup)


def _without_secrets(record: Record) -> Record:
    """The scope stays, so that erasing an account finds a record that was written back."""
    return replace(record, key="", token="", attempt_id="", revoked=(), history=())
