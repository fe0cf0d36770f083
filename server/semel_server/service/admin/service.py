"""Checks each admin call's role and namespace, runs its handler, and writes the audit log."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from google.protobuf.message import Message

from semel.v1 import admin_pb2 as pb
from semel_server.config.model import DEFAULT_NAMESPACE
from semel_server.core.commands import Command, Lookup
from semel_server.core.errors import Reason, Refusal, StoreError
from semel_server.core.observer import Observer
from semel_server.engine.committer import UNAVAILABLE
from semel_server.service.access import Role
from semel_server.service.admin import listing
from semel_server.service.admin.entries import history_of
from semel_server.service.admin.losses import fill_finding, fill_loss
from semel_server.service.admin.reading import rehearse
from semel_server.service.admin.repairs import Repairs
from semel_server.service.call import Call, Method
from semel_server.service.decode import target
from semel_server.service.kept_endings import KeptEndings
from semel_server.service.reporting import report
from semel_server.service.routes import Route, find_route
from semel_server.service.survey import KEY_HASH, RECORD_HASH, Scanner

log = logging.getLogger(__name__)


class AdminService:
    """The handlers of `semel.v1.AdminService`, which the command line and the console call."""

    def __init__(
        self, routes: Mapping[str, Route], scanner: Scanner, kept: KeptEndings, observer: Observer
    ) -> None:
        self._routes = routes
        self._scanner = scanner
        self._kept = kept
        self._observer = observer

    def methods(self) -> dict[str, Method]:
        repairs = Repairs(self._scanner, self._kept, self._observer)
        return {
            "Namespaces": Method(Role.LISTING, self._namespaces),
            "List": self._in_namespace(Role.LISTING, self._list),
            "History": self._in_namespace(Role.SUPPORT, self._history),
            "Stats": self._in_namespace(Role.SUPPORT, self._stats),
            "Resolve": self._in_namespace(Role.RESOLVING, repairs.resolve),
            "ResolveMany": self._in_namespace(Role.RESOLVING, repairs.resolve_many),
            "Redact": self._in_namespace(Role.ADMIN, repairs.redact),
            "Correct": self._in_namespace(Role.ADMIN, repairs.correct),
            "Erase": self._in_namespace(Role.ADMIN, repairs.erase),
        }

    def _in_namespace(
        self, role: Role, handle: Callable[[Any, Route, Call], Awaitable[Message | Refusal]]
    ) -> Method:
        async def checked(request: Any, call: Call) -> bytes | Refusal:
            name = request.namespace or DEFAULT_NAMESPACE
            route = find_route(self._routes, name, call.caller)
            if route.remote:
                raise Refusal(
                    Reason.PLACEMENT_CONFLICT,
                    f"the home of namespace {name} is region {route.remote}; ask a server there",
                )
            if blocked := route.wholly_blocked:
                return self._refuse(blocked, None)
            try:
                response = await handle(request, route, call)
            except StoreError:
                return self._refuse(UNAVAILABLE, None)
            return response if isinstance(response, Refusal) else response.SerializeToString()

        return Method(role, checked)

    async def _namespaces(self, _: pb.NamespacesRequest, call: Call) -> bytes:
        caller = call.caller
        response = pb.NamespacesResponse(
            caller=caller.name, role=caller.role, authenticated=caller.authenticated
        )
        for name in sorted(filter(caller.may_use, self._routes)):
            route = self._routes[name]
            blocked = refusal.message if (refusal := route.wholly_blocked) else ""
            namespace = response.namespaces.add(name=name, home=route.remote, blocked=blocked)
            if not route.remote:
                _fill_health(namespace.store, route)
                closed = [shard.engine.link.name for shard in route.shards if not shard.is_open]
                namespace.missing_shards.extend(closed if len(closed) < len(route.shards) else ())
        return response.SerializeToString()

    async def _list(self, request: pb.ListRequest, route: Route, call: Call) -> Message:
        if not (request.in_doubt or request.held):
            call.caller.require(Role.SUPPORT)
        if request.with_checkpoints:
            call.caller.require(Role.RESOLVING)
        if request.with_checkpoints or call.caller.role is Role.RECONCILER:
            self._observer.reconciler_called(route.policy.namespace)
        page = await listing.list_page(self._scanner, route, request)
        _audit("admin_list", route, call, entries=len(page.entries))
        return page

    async def _stats(self, _: pb.StatsRequest, route: Route, __: Call) -> Message:
        return await listing.stats(self._scanner, route)

    async def _history(
        self, request: pb.HistoryRequest, route: Route, call: Call
    ) -> Message | Refusal:
        command = Lookup(*target(request, route.policy, call.actor))
        (outcome,) = await rehearse(route, [command])
        if isinstance(outcome, Refusal):
            return self._refuse(outcome, command)
        payloads = call.caller.has(Role.READ) and not request.without_payloads
        hashes = {
            "key_hash": command.id[KEY_HASH].hex(),
            "record_hash": command.id[RECORD_HASH].hex(),
        }
        _audit("admin_history", route, call, **hashes, payloads=payloads)
        history = history_of(command, outcome.record, outcome.now, payloads=payloads)
        fill_loss(history.loss, route, command.id, outcome.record, outcome.now)
        return history

    def _refuse(self, refusal: Refusal, command: Command | None) -> Refusal:
        report(self._observer, command, refusal)
        return refusal


def _fill_health(out: pb.StoreHealth, route: Route) -> None:
    """Of several shards, show the one that is worst off."""
    link = max(route.links, key=lambda link: (link.finding is not None, not link.up))
    all_well = len(route.shards) > 1 and link.up and not link.finding
    out.name = route.policy.namespace if all_well else link.name
    out.up, out.cause = link.up, link.cause
    if finding := link.finding:
        fill_finding(out.finding, finding)


def _audit(event: str, route: Route, call: Call, **details: object) -> None:
    who = {"namespace": route.policy.namespace, "caller": call.caller.name}
    log.info(event, extra=who | details)
