"""Counts and logs what the server does. This is the hot path: plain numbers, and no locks."""

import logging
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime

from msgspec import Struct

from semel_server.core.commands import Abandon, Answer, Command, Finish, Verdict
from semel_server.core.errors import Reason, Refusal
from semel_server.core.observer import Observer
from semel_server.core.record import Record
from semel_server.service.survey import KEY_HASH, RECORD_HASH
from semel_server.telemetry.logs import LogWriter

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
GROUP_SIZES = (1, 2, 5, 10, 25, 50, 100, 250, 500, 1000)
SHARES = (0, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)

# Looking a member up on its enum is slow.
_HIT, _EXPIRED, _FAILED = Verdict.HIT, Verdict.EXPIRED, Verdict.FAILED
_LATE_COMPLETE = Verdict.LATE_COMPLETE
_now = datetime.now


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = [float(bound) for bound in bounds]
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class NamespaceCounts:
    __slots__ = ("callers", "decisions", "redis_hits", "retention_left", "store_hits")

    def __init__(self) -> None:
        self.callers: dict[str, int] = {}
        self.decisions = dict.fromkeys(Verdict, 0)
        self.redis_hits = 0
        self.store_hits = 0
        self.retention_left = Histogram(SHARES)


class _DecisionLine(Struct, gc=False, omit_defaults=True):
    time: datetime
    level: str
    event: str
    decision: str
    namespace: str
    key_hash: str
    record_hash: str
    attempt: int
    caller: str
    tier: str
    kind: str = ""


class TelemetryRecorder(Observer):
    """The observer that keeps the server's counts and logs its decisions.

    It is changed only on the event loop. Without a writer it logs nothing.
    """

    def __init__(self, namespaces: Iterable[str], writer: LogWriter | None) -> None:
        self.namespaces = {name: NamespaceCounts() for name in namespaces}
        self.refusals = dict.fromkeys(Reason, 0)
        self.forwards: Counter[tuple[str, str]] = Counter()
        self.rpcs: Counter[tuple[str, str]] = Counter()
        self.rpc_seconds: dict[str, Histogram] = defaultdict(lambda: Histogram(SECONDS))
        self.store_seconds: dict[str, Histogram] = defaultdict(lambda: Histogram(SECONDS))
        self.store_errors: Counter[str] = Counter()
        self.group_sizes = Histogram(GROUP_SIZES)
        self.reaped_rows: Counter[str] = Counter()
        self.reaper_lag: dict[str, float] = {}
        # By namespace, in seconds since the epoch.
        self.reconciler_calls: dict[str, float] = {}
        self.settings_refused = False
        self.writer = writer
        self._info = writer.put if writer and writer.level <= logging.INFO else None
        self._warn = writer.put if writer and writer.level <= logging.WARNING else None

    def decided(self, command: Command, answer: Answer) -> None:
        verdict, record = answer.verdict, answer.record
        namespace = command.policy.namespace
        counts = self.namespaces[namespace]
        counts.decisions[verdict] += 1
        try:
            counts.callers[command.actor.who] += 1
        except KeyError:
            # A repair adds its operator's name after a space. That is free text, so it is no label.
            caller = command.actor.who.partition(" ")[0]
            counts.callers[caller] = counts.callers.get(caller, 0) + 1
        put, level, kind = self._info, "info", ""
        attempt = record.attempt if record else 0
        if verdict is _HIT and record:
            if answer.copied_at:
                counts.redis_hits += 1
            else:
                counts.store_hits += 1
            ends = record.expires_at
            counts.retention_left.observe((ends - answer.now) / (ends - record.updated_at or 1))
        elif verdict is _EXPIRED:
            counts.retention_left.observe(0.0)
        elif verdict is _FAILED:
            kind = _failure_kind(command)
        elif verdict is _LATE_COMPLETE and record:
            put, level, attempt = self._warn, "warning", _late_attempt(record)
        if put:
            put(
                _DecisionLine(
                    _now(UTC),
                    level,
                    "decision",
                    verdict,
                    namespace,
                    command.id[KEY_HASH].hex(),
                    command.id[RECORD_HASH].hex(),
                    attempt,
                    command.actor.who,
                    "redis" if answer.copied_at else "store",
                    kind,
                )
            )

    def refused(self, refusal: Refusal, command: Command | None) -> None:
        self.refusals[refusal.reason] += 1
        if self._info:
            self._info(_line("refused", command, reason=refusal.reason, message=refusal.message))

    def forwarded(self, command: Command, region: str) -> None:
        self.forwards[command.policy.namespace, region] += 1
        if self._info:
            self._info(_line("forwarded", command, region=region))

    def rpc_finished(
        self,
        method: str,
        status: str,
        seconds: float,
        trace_headers: Mapping[str, str],
        outcomes: Sequence[object],
        command: Command | None,
    ) -> None:
        self.rpcs[method, status] += 1
        self.rpc_seconds[method].observe(seconds)

    def reconciler_called(self, namespace: str) -> None:
        self.reconciler_calls[namespace] = time.time()

    def store_called(self, call: str, seconds: float, ok: bool) -> None:
        self.store_seconds[call].observe(seconds)
        self.store_errors[call] += not ok

    def group_started(self, operations: int) -> None:
        self.group_sizes.observe(operations)

    def reaped(self, store: str, rows: int, lag_seconds: float) -> None:
        self.reaped_rows[store] += rows
        self.reaper_lag[store] = lag_seconds


def _failure_kind(command: Command) -> str:
    if isinstance(command, Abandon):
        return "unknown" if command.unknown else "retryable"
    return "final"


def _late_attempt(record: Record) -> int:
    """The attempt whose Complete was refused. The rules have just put it in the history."""
    return record.history[-1].attempt


def _line(event: str, command: Command | None, **fields: str) -> dict[str, object]:
    line: dict[str, object] = {"time": _now(UTC), "level": "info", "event": event, **fields}
    if command is not None:
        line["operation"] = _operation(command)
        line["namespace"] = command.policy.namespace
        line["key_hash"] = command.id[KEY_HASH].hex()
        line["record_hash"] = command.id[RECORD_HASH].hex()
        line["caller"] = command.actor.who
    return line


def _operation(command: Command) -> str:
    if isinstance(command, Finish):
        return "fail" if command.result.failed else "complete"
    return "fail" if isinstance(command, Abandon) else type(command).__name__.lower()
