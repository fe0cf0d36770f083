"""The admin calls: who may make them, where, and what they leave in the logs."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from google.protobuf.message import Message

from semel.v1 import admin_pb2 as pb
from semel.v1 import idempotency_pb2
from semel_server.config.model import DEFAULT_NAMESPACE
from semel_server.core import codec, limits, rules
from semel_server.core.commands import Actor, Answer, Command, Lookup, Redact, Resolve
from semel_server.core.errors import Reason, Refusal, StoreError
from semel_server.core.observer import Observer
from semel_server.engine.committer import UNAVAILABLE
from semel_server.engine.decider import CORRUPT
from semel_server.engine.store_link import HEARTBEAT
from semel_server.engine.submission import Outcome
from semel_server.service import fields
from semel_server.service.access import Role
from semel_server.service.admin import listing
from semel_server.service.admin.entries import fill_summary, history_of
from semel_server.service.call import Call, Method
from semel_server.service.decode import target
from semel_server.service.encode import REFUSALS, state_of
from semel_server.service.routes import Route, find_route
from semel_server.service.survey import KEY_HASH, RECORD_HASH, Scanner

log = logging.getLogger(__name__)

OPERATOR_CHARACTERS = 128


class AdminService:
    def __init__(self, routes: Mapping[str, Route], scanner: Scanner, observer: Observer) -> None:
        self._routes = routes
        self._scanner = scanner
        self._observer = observer

    def methods(self) -> dict[str, Method]:
        return {
            "Namespaces": Method(Role.ADMIN, self._namespaces),
            "List": self._in_namespace(self._list),
            "History": self._in_namespace(self._history),
            "Stats": self._in_namespace(self._stats),
            "Resolve": self._in_namespace(self._resolve),
            "Redact": self._in_namespace(self._redact),
        }

    def _in_namespace(
        self, handle: Callable[[Any, Route, Call], Awaitable[Message | Refusal]]
    ) -> Method:
        async def checked(request: Any, call: Call) -> bytes | Refusal:
            name = request.namespace or DEFAULT_NAMESPACE
            route = find_route(self._routes, name, call.caller)
            if route.remote:
                raise Refusal(
                    Reason.PLACEMENT_CONFLICT,
                    f"the home of namespace {name} is region {route.remote}; ask a server there",
                )
            if route.blocked:
                return self._refuse(route.blocked, None)
            try:
                response = await handle(request, route, call)
            except StoreError:
                return self._refuse(UNAVAILABLE, None)
            return response if isinstance(response, Refusal) else response.SerializeToString()

        return Method(Role.ADMIN, checked)

    async def _namespaces(self, _: pb.NamespacesRequest, call: Call) -> bytes:
        response = pb.NamespacesResponse()
        for name in sorted(filter(call.caller.may_use, self._routes)):
            response.namespaces.add(name=name, home=self._routes[name].remote)
        return response.SerializeToString()

    async def _list(self, request: pb.ListRequest, route: Route, call: Call) -> Message:
        page = await listing.list_page(self._scanner, route, request)
        _audit("admin_list", route, call, entries=len(page.entries))
        return page

    async def _stats(self, _: pb.StatsRequest, route: Route, __: Call) -> Message:
        return await listing.stats(self._scanner, route)

    async def _history(
        self, request: pb.HistoryRequest, route: Route, call: Call
    ) -> Message | Refusal:
        command = Lookup(*target(request, route.policy, call.actor))
        # Not through the engine, which may answer from a copy. Copies have no history.
        now, rows, _ = await route.engine.link.read([command.id])
        row = rows.get(command.id)
        stored = codec.decode_record(command.id, row.body) if row else None
        if row and stored is None:
            return self._refuse(CORRUPT, command)
        hashes = command.id[KEY_HASH].hex(), command.id[RECORD_HASH].hex()
        _audit("admin_history", route, call, key_hash=hashes[0], record_hash=hashes[1])
        return history_of(command, rules.as_of(stored, now), now)

    async def _resolve(
        self, request: pb.ResolveRequest, route: Route, call: Call
    ) -> Message | Refusal:
        named = target(request, route.policy, _actor(call, request.operator))
        if request.attempt < 1:
            raise fields.invalid("attempt must be 1 or more")
        if not (request.HasField("result") or request.not_run):
            raise fields.invalid("result or not_run is required")
        result = None if request.not_run else fields.result(request.result)
        command = Resolve(*named, request.attempt, result, _reason(request.reason))
        (outcome,) = await route.engine.execute([command])
        return self._reply(pb.ResolveResponse(), command, outcome, call)

    async def _redact(
        self, request: pb.RedactRequest, route: Route, call: Call
    ) -> Message | Refusal:
        named = target(request, route.policy, _actor(call, request.operator))
        command = Redact(*named, _reason(request.reason))
        # Not even a caller's leaving may come between erasing a result and voiding its copies.
        erasing = asyncio.create_task(route.engine.redact(command))

        def report(task: asyncio.Task[Outcome]) -> Message | Refusal:
            return self._reply(pb.RedactResponse(), command, task.result(), call)

        try:
            await asyncio.shield(erasing)
        except asyncio.CancelledError:
            erasing.add_done_callback(report)
            raise
        reply = report(erasing)
        if not isinstance(reply, Refusal) and route.engine.copies_for("") is not None:
            # Other servers learn at their next heartbeat that older copies are void.
            await asyncio.sleep(2 * HEARTBEAT)
        return reply

    def _reply(
        self,
        response: pb.ResolveResponse | pb.RedactResponse,
        command: Command,
        outcome: Outcome,
        call: Call,
    ) -> Message | Refusal:
        call.outcomes = [outcome]
        if isinstance(outcome, Refusal):
            return self._refuse(outcome, command)
        self._observer.decided(command, outcome)
        if refusal := REFUSALS.get(outcome.verdict):
            return Refusal(refusal.reason, f"{refusal.message}; {_standing(outcome)}")
        assert outcome.record is not None
        fill_summary(response.entry, command.id, outcome.record, command.policy, outcome.now)
        return response

    def _refuse(self, refusal: Refusal, command: Command | None) -> Refusal:
        self._observer.refused(refusal, command)
        return refusal


def _actor(call: Call, operator: str) -> Actor:
    """The caller is proven and the operator only stated, so the one never replaces the other."""
    name = fields.text("operator", operator, 0, OPERATOR_CHARACTERS).strip()
    return Actor(f"{call.actor.who} ({name})", call.actor.where) if name else call.actor


def _reason(reason: str) -> str:
    return fields.text("reason", reason.strip(), 1, limits.MESSAGE_CHARACTERS)


def _standing(answer: Answer) -> str:
    if answer.record is None:
        return "there is no record with that namespace, scope and key"
    state = idempotency_pb2.State.Name(state_of(answer.record, answer.now))
    return f"it is {state.removeprefix('STATE_').lower()} at attempt {answer.record.attempt}"


def _audit(event: str, route: Route, call: Call, **details: object) -> None:
    who = {"namespace": route.policy.namespace, "caller": call.caller.name}
    log.info(event, extra=who | details)
