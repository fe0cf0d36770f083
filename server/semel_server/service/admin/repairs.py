"""The admin calls that change records: Resolve, ResolveMany, Redact, Correct and Erase."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from semel.v1 import admin_pb2 as pb
from semel.v1 import idempotency_pb2
from semel_server.core import limits, rules
from semel_server.core.commands import Actor, Answer, Command, Correct, Erase, Redact, Resolve
from semel_server.core.errors import Reason, Refusal
from semel_server.core.observer import Observer
from semel_server.core.record import Action, Status
from semel_server.engine.step import Outcome, Step
from semel_server.service import fields
from semel_server.service.access import Role
from semel_server.service.admin import paging
from semel_server.service.admin.entries import fill_summary, hide_result
from semel_server.service.admin.reading import rehearse
from semel_server.service.admin.scopes import accounts_in, belongs_to
from semel_server.service.call import Call
from semel_server.service.decode import target
from semel_server.service.encode import REFUSALS, state_of
from semel_server.service.kept_endings import KeptEndings
from semel_server.service.reach import Reach, out_of_reach
from semel_server.service.reporting import report
from semel_server.service.routes import Regional, Route, Shard
from semel_server.service.statuses import fill_error
from semel_server.service.survey import Chunk, Scanner, slices

OPERATOR_CHARACTERS = 128
# Once an erasure has passed over a shard, its page tokens start with this. So its last token is not
# empty, and no caller can take the part for the whole.
_INCOMPLETE = "incomplete-"
_ERASED_IN_PART = Refusal(
    Reason.STORE_UNAVAILABLE, "the erasure is done only in the shards that could be reached"
)

T = TypeVar("T")
Changed = TypeVar("Changed", pb.ResolveResponse, pb.RedactResponse, pb.CorrectResponse)


class Repairs:
    """The handlers of the admin calls that change records.

    `AdminService` calls these once it has checked the caller and found the namespace's route.
    """

    def __init__(self, scanner: Scanner, kept: KeptEndings, observer: Observer) -> None:
        self._scanner = scanner
        self._kept = kept
        self._observer = observer
        self._running: set[asyncio.Task[Any]] = set()

    async def resolve(
        self, request: pb.ResolveRequest, route: Route, call: Call
    ) -> pb.ResolveResponse | Refusal:
        command = _resolution(request, route, call)
        (outcome,) = await self._execute(route, [command], call)
        response = _reply(pb.ResolveResponse(), command, outcome)
        if not isinstance(response, Refusal):
            hide_result(response.entry, call.caller)
        return response

    async def resolve_many(
        self, request: pb.ResolveManyRequest, route: Route, call: Call
    ) -> pb.ResolveManyResponse:
        if not 1 <= len(request.resolutions) <= limits.RESOLUTIONS:
            raise fields.invalid(f"resolutions must be 1 to {limits.RESOLUTIONS}")
        if any(it.namespace not in ("", route.policy.namespace) for it in request.resolutions):
            raise fields.invalid("resolutions must all be in the request's namespace")
        commands = [_resolution(it, route, call) for it in request.resolutions]
        if len({command.id for command in commands}) < len(commands):
            raise fields.invalid("resolutions must not name a record twice")
        if request.dry_run:
            outcomes = await rehearse(route, commands)
        else:
            outcomes = await self._execute(route, commands, call)
        response = pb.ResolveManyResponse()
        for command, outcome in zip(commands, outcomes, strict=True):
            _fill_resolution(response.resolutions.add(), command, outcome, call)
        if response.ByteSize() > limits.BATCH_BYTES:
            for resolution in response.resolutions:
                for entry in (resolution.entry, resolution.current):
                    if entry.record.labels:
                        entry.record.labels.clear()
        return response

    async def redact(
        self, request: pb.RedactRequest, route: Route, call: Call
    ) -> pb.RedactResponse | Refusal:
        named = target(request, route.policy, _actor(call, request.operator))
        command = Redact(*named, _reason(request.reason), request.revision)
        outcome = await self._to_the_end(self._replace_result(route, command, call))
        return _reply(pb.RedactResponse(), command, outcome)

    async def correct(
        self, request: pb.CorrectRequest, route: Route, call: Call
    ) -> pb.CorrectResponse | Refusal:
        named = target(request, route.policy, _actor(call, request.operator))
        if not request.HasField("result"):
            raise fields.invalid("result is required")
        result = fields.result(request.result)
        command = Correct(*named, result, _reason(request.reason), request.revision)
        outcome = await self._to_the_end(self._replace_result(route, command, call))
        return _reply(pb.CorrectResponse(), command, outcome)

    async def erase(
        self, request: pb.EraseRequest, route: Route, call: Call
    ) -> pb.EraseResponse | Refusal:
        if not (request.account or request.scope):
            raise fields.invalid("account or scope is required")
        owns = belongs_to(request.account) if request.account else request.scope.__eq__
        actor, reason = _actor(call, request.operator), _reason(request.reason)
        if request.page_token == _INCOMPLETE:
            return _ERASED_IN_PART
        namespace, reach = route.policy.namespace, Reach(route)
        token = request.page_token.removeprefix(_INCOMPLETE)
        spans = paging.remaining(slices(namespace), namespace, token)
        page = pb.EraseResponse()
        rows = size = 0
        accounts = accounts_in(request.account, request.scope)
        async for chunk in self._scanner.walk(reach, spans, open_only=False, accounts=accounts):
            page.corrupt_ids.extend(i.hex() for i, record in chunk.records.items() if not record)
            commands = [
                Erase(record_id, route.policy, record.scope, record.key, actor, reason)
                for record_id, record in chunk.records.items()
                if record and record.status is not Status.TOMBSTONE and owns(record.scope)
            ]
            refusal = None
            if commands and not request.dry_run:
                refusal = await self._to_the_end(self._erase(reach, commands, call))
            if refusal is None:
                _count(page, commands, chunk)
            elif not reach.pass_over(route.shard_of(commands[0].id)):
                return refusal
            rows, size = rows + chunk.rows, size + chunk.size
            if chunk.last is not None and (chunk.overdue or paging.is_full(rows, size)):
                page.next_page_token = chunk.last.hex()
                break
        if not (page.next_page_token or request.dry_run):
            await self._to_the_end(_void_all_copies(reach))
        page.progress = paging.progress(page.next_page_token)
        page.missing_shards.extend(reach.missing)
        if (reach.missing or token != request.page_token) and not request.dry_run:
            page.next_page_token = _INCOMPLETE + page.next_page_token
        return page

    async def _erase(self, reach: Reach, commands: Sequence[Erase], call: Call) -> Refusal | None:
        """Erase records of one shard, and void their copies: the last page may never be asked for.

        The first voiding covers a server that dies just after the write.
        """
        route, shard = reach.route, reach.route.shard_of(commands[0].id)
        if reach.includes(shard):
            with reach.trying(shard):
                await _announce_void(route, shard)
                outcomes = await self._execute(route, commands, call)
                await _announce_void(route, shard)
                return next((it for it in outcomes if isinstance(it, Refusal)), None)
        return out_of_reach(shard)

    async def _replace_result(self, route: Route, command: Command, call: Call) -> Outcome:
        (outcome,) = await self._execute(route, [command], call)
        # An unconfirmed write may have landed, and a refused one may be the resend of such a write.
        if isinstance(outcome, Refusal) or _was_ever_replaced(outcome):
            await _announce_void(route, route.shard_of(command.id))
            await _wait_until_heard(route)
        return outcome

    async def _execute(
        self, route: Route, commands: Sequence[Command], call: Call
    ) -> list[Outcome]:
        call.command = commands[0] if len(commands) == 1 else None
        call.outcomes = outcomes = await self._to_the_end(self._decide(route, commands))
        return outcomes

    async def _decide(self, route: Route, commands: Sequence[Command]) -> list[Outcome]:
        if isinstance(commands[0], Resolve) and commands[0].reconciler:
            self._observer.reconciler_called(route.policy.namespace)
        steps = [Step(command=it, outcome=route.shard_of(it.id).blocked) for it in commands]
        allowed = [step for step in steps if step.outcome is None]
        # An ending that this server keeps says what happened, so it is applied first.
        self._kept.submit_ahead_of(route, [step.command for step in allowed])
        await route.decide(allowed)
        outcomes: list[Outcome] = [step.outcome for step in steps]
        for command, outcome in zip(commands, outcomes, strict=True):
            report(self._observer, command, outcome)
        return outcomes

    async def _to_the_end(self, work: Coroutine[Any, Any, T]) -> T:
        """Run work to its end even if the caller leaves.

        A change must still be reported, and its copies voided.
        """
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return await asyncio.shield(task)


async def _announce_void(route: Route, shard: Shard) -> None:
    """Invalidate a shard's copies in Redis. Other servers hear at their next heartbeat.

    Overwriting a copy is not enough: Redis may be unreachable, or bring the old one back.
    """
    engine = shard.engine
    engine.hear_of_redaction(route.policy.namespace, engine.link.now() + limits.SECOND)
    await engine.share_redactions()


async def _void_all_copies(reach: Reach) -> None:
    for shard in filter(reach.includes, reach.route.shards):
        with reach.trying(shard):
            await _announce_void(reach.route, shard)
    await _wait_until_heard(reach.route)


async def _wait_until_heard(route: Route) -> None:
    """Wait until every server knows that copies are void."""
    engine = route.shards[0].engine
    # Another region may have a Redis where this one has none.
    if engine.has_front or not isinstance(route.placement, Regional):
        await asyncio.sleep(2 * engine.link.timings.heartbeat)


def _was_ever_replaced(answer: Answer) -> bool:
    history = answer.record.history if answer.record else ()
    return any(event.action in (Action.REDACTED, Action.CORRECTED) for event in history)


def _count(page: pb.EraseResponse, commands: list[Erase], chunk: Chunk) -> None:
    for command in commands:
        record = chunk.records[command.id]
        assert record is not None
        page.matched += 1
        page.erased += rules.has_content(record)
        page.held += record.checkpoint is not None
        page.in_progress += rules.is_live(record, chunk.now)
        page.with_receipt += record.has_receipt


def _resolution(request: pb.ResolveRequest, route: Route, call: Call) -> Resolve:
    named = target(request, route.policy, _actor(call, request.operator))
    if request.attempt < 1:
        raise fields.invalid("attempt must be 1 or more")
    if not (request.HasField("result") or request.not_run):
        raise fields.invalid("result or not_run is required")
    result = None if request.not_run else fields.result(request.result)
    reconciler = request.reconciler or not call.caller.has(Role.ADMIN)
    if reconciler and not request.revision:
        # The owner may have come back and acted since the reconciler looked.
        raise fields.invalid("revision is required of a reconciler")
    return Resolve(
        *named,
        request.attempt,
        result,
        _reason(request.reason),
        request.revision,
        reconciler,
        request.fingerprint,
        request.strict_fingerprint,
    )


def _actor(call: Call, operator: str) -> Actor:
    """Name who made a change: the authenticated caller, and the operator in brackets.

    The operator's name is only stated, so it never replaces the caller's.
    """
    name = fields.text("operator", operator, 0, OPERATOR_CHARACTERS).strip()
    return Actor(f"{call.actor.who} ({name})", call.actor.where) if name else call.actor


def _reason(reason: str) -> str:
    return fields.text("reason", reason.strip(), 1, limits.MESSAGE_CHARACTERS)


def _reply(response: Changed, command: Command, outcome: Outcome) -> Changed | Refusal:
    return _fill(response.entry, command, outcome) or response


def _fill_resolution(out: pb.Resolution, command: Command, outcome: Outcome, call: Call) -> None:
    entry = out.entry
    if refusal := _fill(entry, command, outcome):
        fill_error(out.error, refusal)
        entry = out.current
        if isinstance(outcome, Answer) and outcome.record is not None:
            fill_summary(entry, command.id, outcome.record, command.policy, outcome.now)
    hide_result(entry, call.caller)


def _fill(entry: pb.Entry, command: Command, outcome: Outcome) -> Refusal | None:
    """Show the changed record, unless the change was refused."""
    if isinstance(outcome, Refusal):
        return outcome
    if refusal := REFUSALS.get(outcome.verdict):
        return Refusal(refusal.reason, f"{refusal.message}; {_standing(outcome)}")
    assert outcome.record is not None
    fill_summary(entry, command.id, outcome.record, command.policy, outcome.now)
    return None


def _standing(answer: Answer) -> str:
    if answer.record is None:
        return "there is no record with that namespace, scope and key"
    state = idempotency_pb2.State.Name(state_of(answer.record, answer.now))
    return f"it is {state.removeprefix('STATE_').lower()} at attempt {answer.record.attempt}"
