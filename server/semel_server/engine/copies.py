"""Copies of finished records in the Redis front, and when one may be believed."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from semel_server.core import codec, rules
from semel_server.core.commands import REPLACES_RESULT, Answer, Claim, Command, Lookup
from semel_server.core.limits import KIB, MILLISECOND, SECOND
from semel_server.core.record import Status
from semel_server.engine.front_calls import BYTES_PER_CALL, FrontCalls
from semel_server.engine.store_link import StoreLink
from semel_server.stores.redis.front import Entry

log = logging.getLogger(__name__)

# A copy ends this long before its record's retention, in case two stores' clocks differ.
SKEW_MARGIN = 5 * SECOND
_MAX_UNUSABLE = 10_000
# A result's body that is larger is copied before its reply, so that copies cannot pile up.
_LARGE_BODY = 16 * KIB
_FINISHED = Status.FINISHED


class Copies:
    """Answers retries from Redis for `Engine`, or with `home` for that region's `Forwarder`.

    `redacted_until` gives, for a namespace, the time before which its copies are void.

    A redaction overwrites the copy. That is not enough alone: Redis may be unreachable just then,
    or bring the old value back in a failover.
    """

    def __init__(
        self,
        calls: FrontCalls,
        link: StoreLink,
        home: str,
        redacted_until: Callable[[str], int],
    ) -> None:
        self._calls = calls
        self._front = calls.front
        self._link = link
        self._home = f"/{home}" if home else ""
        self._redacted_until = redacted_until
        self.write = calls.write
        # Ids whose copies were found unusable, and which a refill may therefore overwrite.
        self._unusable: set[bytes] = set()

    def look_up(
        self, commands: Sequence[Command], then: Callable[[dict[int, Answer]], object]
    ) -> bool:
        """Ask Redis, and give `then` the answers that its copies hold, by position.

        Returns False, and never calls `then`, if there is nothing to ask or nobody to ask it.
        """
        link = self._link
        asked = [
            i
            for i, command in enumerate(commands)
            # A caller that only observes runs the work again, which the store must count.
            if (not command.observed if type(command) is Claim else type(command) is Lookup)
        ]
        # An overdue server may not have heard that some copies are void, and its store can answer.
        if not (asked and self._front.up and link.trust.copies.name) or link.overdue:
            return False
        prefix = self._prefix()
        keys = [prefix + commands[i].id for i in asked]

        def read(values: asyncio.Future[list[bytes]]) -> None:
            answers, now = {}, link.now()
            try:
                for i, key, value in zip(asked, keys, values.result(), strict=True):
                    if value and (copy := self._believe(commands[i], key, value, now)):
                        _, answer = rules.decide(copy.record, commands[i], now)
                        answer.copied_at = copy.copied_at
                        answers[i] = answer
            except Exception:
                log.exception("copies_failed")
            then(answers)

        self._calls.reads.submit(keys).add_done_callback(read)
        return True

    async def answer(self, commands: Sequence[Command]) -> dict[int, Answer]:
        """`look_up` for a caller that waits."""
        found: asyncio.Future[dict[int, Answer]] = asyncio.get_running_loop().create_future()

        def then(answers: dict[int, Answer]) -> None:
            if not found.cancelled():
                found.set_result(answers)

        return await found if self.look_up(commands, then) else {}

    def keep(self, answered: Sequence[tuple[Command, Answer]]) -> bool:
        """Queue copies of the finished records among committed answers.

        Returns whether their replies must wait for `write`. Most need not: a retry that beats its
        copy asks the store.
        """
        if not (answered and self._front.up and self._link.trust.writes_copies):
            return False
        prefix, branch = self._prefix(), self._link.trust.copies.branch
        calls, queued, must_wait = self._calls, self._calls.queued, False
        for command, answer in answered:
            record = answer.record
            if record is None or record.result is None or record.status is not _FINISHED:
                continue
            # A result that is replaced must be gone from Redis before anyone is told that it is.
            replaces = answer.verdict in REPLACES_RESULT
            must_wait |= replaces or len(record.result.body) > _LARGE_BODY
            # The store can be read faster than Redis takes large values, so those go uncopied.
            if calls.unsent_bytes > BYTES_PER_CALL and isinstance(command, (Claim, Lookup)):
                continue
            valid_until = min(answer.now + command.policy.cache, record.expires_at - SKEW_MARGIN)
            lifetime = (valid_until - answer.now) // MILLISECOND
            key = prefix + command.id
            # A refill never replaces a good copy, which may be a redacted one.
            overwrite = replaces or command.id in self._unusable
            if overwrite or (lifetime > 0 and key not in queued):
                self._unusable.discard(command.id)
                # The scope stays, so that erasing an account finds a record that was written back.
                bare = replace(record, key="", token="", attempt_id="", revoked=(), history=())
                value = codec.encode(key, codec.Copy(answer.now, valid_until, bare, True, branch))
                calls.unsent_bytes += len(value) - (len(queued[key].value) if key in queued else 0)
                queued[key] = Entry(key, value, max(lifetime, 1), overwrite)
        calls.write_soon()
        return must_wait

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
