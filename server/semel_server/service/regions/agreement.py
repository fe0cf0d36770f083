"""Keeps a namespace closed while the regions might both grant its keys.

Two regions that each believed themselves the home would never forward to each other, and so never
find out. Hence a region decides a shared namespace only after every other region has agreed once.
The agreement is stored, so that from then on the others may be down. It counts only between regions
that list the same regions, or else one of them could have a rival that it never asks.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Mapping
from hashlib import sha256
from itertools import product, zip_longest

import grpc

from semel_server.core.errors import Reason, Refusal, StoreError
from semel_server.engine import Engine
from semel_server.engine.store_link import StoreLink
from semel_server.service.regions.moves import VIEW, has_moved
from semel_server.service.regions.peer import Peer
from semel_server.service.routes import Regional, Route, SharedStore

log = logging.getLogger(__name__)

# In seconds.
INTERVAL = 1.0
INTERVAL_UNTIL_AGREED = 0.1
_DESCRIBE_TIMEOUT = 2.0
# The prefix of the note, in the main store, that names the shards of a shared namespace as they
# were when all last answered.
_INSTANCES = "instances/"


class Agreement:
    """Asks the other regions who decides each namespace, and blocks routes until they agree.

    `Regions` runs `watch_peer` for each peer, and calls `review` on every change.
    """

    def __init__(
        self, main: Engine, routes: Mapping[str, Route], region: str, peers: list[str]
    ) -> None:
        self._main = main
        self._routes = routes
        self._peers = peers
        self._regions = sorted([region, *peers])
        # The regions that each peer last said that it lists.
        self._listed: dict[str, list[str]] = {}
        # What each peer last said of each namespace, by the name of the note that stores it.
        self._heard: dict[str, str] = {}
        self._reviewed: dict[str, Route] = {}
        self.review()

    def review(self) -> None:
        """Open or close each route, by what is known now."""
        for name, route in self._reviewed.items():
            if self._routes.get(name) is not route:
                for peer in self._peers:
                    self._heard.pop(_note(peer, name), None)
        self._reviewed = dict(self._routes)
        for name, route in self._routes.items():
            if isinstance(route.placement, SharedStore):
                # Its URL may lead elsewhere by now.
                route.placement = shared_store(route.links)
            before, disagreement = route.blocked, self._disagreement(route)
            for number, shard in enumerate(route.shards):
                shard.blocked = self._objection(route, number, disagreement)
            if route.blocked and str(route.blocked) != str(before):
                log.warning(
                    "namespace_closed", extra={"namespace": name, "cause": str(route.blocked)}
                )
            elif before and not route.blocked:
                log.info("namespace_open", extra={"namespace": name})

    async def watch_peer(self, peer: Peer) -> None:
        while True:
            peer.reload_certificates()
            with contextlib.suppress(grpc.RpcError, StoreError):
                await self._ask(peer)
            unheard = any(self._view(peer.name, name) is None for name in self._routes)
            soon = unheard and not self._lists_others(peer.name)
            await asyncio.sleep(INTERVAL_UNTIL_AGREED if soon else INTERVAL)

    async def _ask(self, peer: Peer) -> None:
        asked = {name: route for name, route in self._routes.items() if route.confirmed}
        described = await peer.describe(list(asked), _DESCRIBE_TIMEOUT)
        # A reload may have changed some meanwhile.
        asked = {name: route for name, route in asked.items() if self._routes.get(name) is route}
        placements = {placement.namespace: placement for placement in described.placements}
        self._listed[peer.name] = sorted(described.regions)
        views = {}
        for name, route in asked.items():
            # A region without the namespace cannot grant it, and must ask before it ever does.
            view = placements[name].decider if name in placements else str(route.placement)
            if described.region != peer.name:
                view = f"unknown, as its address leads to region {described.region[:63]!a}"
            if view == str(route.placement) and self._lists_others(peer.name):
                continue
            if view:  # or else the replica that answered cannot speak for its region
                views[_note(peer.name, name)] = view
        self._heard |= views
        self.review()
        for name, route in self._routes.items():
            if route.remote == peer.name and name in placements:
                self._main.hear_of_redaction(name, placements[name].redacted_until.ToMicroseconds())
        link = self._main.link
        instances = {
            _INSTANCES + name: " ".join(it.instance for it in route.links)
            for name, route in asked.items()
            if isinstance(route.placement, SharedStore) and len(route.shards) > 1
        }
        for note, view in (instances | views).items():
            if link.notes.get(note) != view:
                await link.put_note(note, view)
        await self._main.share_redactions()

    def _lists_others(self, peer: str) -> bool:
        """Whether the peer has said that it lists other regions than this server does."""
        return self._listed.get(peer, []) not in ([], self._regions)

    def _view(self, peer: str, namespace: str) -> str | None:
        note = _note(peer, namespace)
        return self._heard.get(note) or self._main.link.notes.get(note) or None

    def _objection(self, route: Route, number: int, otherwise: Refusal | None) -> Refusal | None:
        """Why one of a route's shards must stay closed, or None if it may open."""
        name, shard = route.policy.namespace, route.shards[number]
        if not (route.remote or shard.engine.link.identity):
            return None  # its store has never answered, so it can only replay from Redis
        if has_moved(self._main.link, route, number):
            return Refusal(
                Reason.PLACEMENT_CONFLICT,
                f"namespace {name} has been moved, and this server still has its old place",
            )
        if not shard.confirmed:
            return Refusal(
                Reason.STORE_UNAVAILABLE,
                f"namespace {name} opens once the main store has confirmed where its keys are",
            )
        return otherwise

    def _disagreement(self, route: Route) -> Refusal | None:
        """Why the other regions keep a route closed, if they do."""
        name = route.policy.namespace
        views = {peer: self._view(peer, name) for peer in self._peers}
        if isinstance(route.placement, SharedStore) and not route.confirmed:
            if set(views.values()) <= {str(self._as_last_seen(route))}:
                return None
            return Refusal(
                Reason.STORE_UNAVAILABLE,
                f"namespace {name} opens once all of its shards have answered, so that the regions"
                " can tell that they share them",
            )
        for peer, view in views.items():
            if view not in (None, str(route.placement)):
                return Refusal(
                    Reason.PLACEMENT_CONFLICT,
                    f"regions disagree about namespace {name}: here it is {route.placement},"
                    f" and in {peer} it is {view}",
                )
        silent = [peer for peer, view in views.items() if view is None]
        if silent and not route.remote and route.placement != Regional():
            peer, awaited = silent[0], "has been reached and agrees on who decides it"
            if self._lists_others(peer):
                awaited = (
                    f"lists the same [regions]: here they are {', '.join(self._regions)}, and there"
                    f" {', '.join(self._listed[peer])}"
                )
            return Refusal(
                Reason.HOME_UNAVAILABLE, f"namespace {name} opens once region {peer} {awaited}"
            )
        return None

    def _as_last_seen(self, route: Route) -> SharedStore:
        """A route's shared store, if the shards that have not answered yet are as they were.

        Those grant nothing meanwhile, and `review` is called as soon as one answers.
        """
        noted = self._main.link.notes.get(_INSTANCES + route.policy.namespace, "").split()
        pairs = zip_longest([link.instance for link in route.links], noted, fillvalue="")
        return _store_of(seen or before for seen, before in pairs)


def shared_store(links: Iterable[StoreLink]) -> SharedStore:
    return _store_of(link.instance for link in links)


def _store_of(instances: Iterable[str]) -> SharedStore:
    return SharedStore(sha256(" ".join(instances).encode()).hexdigest()[:12])


async def forget_unwatched(
    link: StoreLink, namespaces: Iterable[str], peers: Iterable[str]
) -> None:
    """Drop the agreements that this server will not keep up to date, lest a rollback trust them."""
    watched = {_note(peer, namespace) for peer, namespace in product(peers, namespaces)}
    for note, view in link.notes.items():
        if note.startswith(VIEW) and view and note not in watched:
            await link.put_note(note, "")


def _note(peer: str, namespace: str) -> str:
    return f"{VIEW}{peer}/{namespace}"
