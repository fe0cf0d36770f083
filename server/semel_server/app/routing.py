"""Opens the stores that a configuration names, and routes each namespace to its engine."""

import asyncio
import contextlib
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from semel_server.app.stores import MAIN, store_urls, urls_of
from semel_server.config import Config
from semel_server.config.model import NamespaceConfig
from semel_server.core.errors import ConfigError, StoreError
from semel_server.core.machine import THIS_MACHINE, Machine
from semel_server.core.observer import Observer
from semel_server.core.timings import Timings
from semel_server.engine import Engine
from semel_server.engine.background_loops import BackgroundLoops
from semel_server.engine.front_calls import FrontCalls
from semel_server.engine.heartbeat import Heartbeat
from semel_server.engine.store_link import StoreLink
from semel_server.engine.timers import Timers
from semel_server.service.regions.agreement import forget_unwatched, shared_store
from semel_server.service.regions.moves import (
    record_key_spaces,
    require_same_count,
    was_served_here,
)
from semel_server.service.routes import Home, Placement, Regional, Route, Shard
from semel_server.stores import SharedPools, sqlite_path, store_for
from semel_server.stores.base import Store
from semel_server.stores.redis.front import RedisFront
from semel_server.stores.sealed import Keyring, sealed
from semel_server.stores.shards import shard_count
from semel_server.trust.observe import Lookout

log = logging.getLogger(__name__)


class _RunningStore(NamedTuple):
    engine: Engine
    heartbeat: Heartbeat

    async def stop(self) -> None:
        await self.engine.close()
        await self.heartbeat.stop()


class Routing:
    """Holds a server's stores and routes, and applies its configuration at start and on reload.

    `routes`, `engines` and `links` change in place, so whoever holds them follows. The main store
    comes first. `given` stores stand in for the stores at those URLs.
    """

    def __init__(
        self,
        front: RedisFront | None,
        keyring: Keyring,
        observer: Observer,
        timings: Timings,
        given: Mapping[str, Store],
        machine: Machine = THIS_MACHINE,
    ) -> None:
        self.routes: dict[str, Route] = {}
        self.engines: list[Engine] = []
        self.links: list[StoreLink] = []
        # Called after any change that may open or close a route, before anything else can run.
        self.on_change: Callable[[], None] = lambda: None
        self._front = front
        self._front_calls = FrontCalls(front, machine.monotonic) if front else None
        self._pools: SharedPools = {}
        # Those of each sharded namespace.
        self._timers: defaultdict[str, Timers] = defaultdict(Timers)
        self._keyring = keyring
        self._observer = observer
        self._timings = timings
        self._given = given
        self._machine = machine
        self._config: Config | None = None
        self._running: dict[str, _RunningStore] = {}
        # Stores that a reload has dropped. They stay open for the calls that are still on them.
        self._dropped: dict[str, _RunningStore] = {}
        # Routes that the main store has not yet noted, because it or their own has been down.
        self._unrecorded: list[Route] = []
        self._applied = asyncio.Event()
        self._changing = asyncio.Lock()
        self._loops = BackgroundLoops(self._catch_up)

    async def apply(self, config: Config) -> None:
        """Serve this configuration's namespaces, or raise ConfigError and go on as before.

        At the start a store may be down, and its namespaces wait for it. On a reload a namespace
        that is new or has moved needs both its store and the main one.
        """
        async with self._changing:
            if self._config is not None and config.store_url != self._config.store_url:
                raise ConfigError("store: the main store changes only with a restart")
            known = self._dropped | self._running
            started = await self._start_stores(config, known)
            running = {url: (known | started)[url] for url in store_urls(config)}
            try:
                routes = self._plan(config, running)
                unrecorded = await self._record_changes(config, running, routes)
            except BaseException:
                await _stop(started.values())
                raise
            self._config, self._running, self._unrecorded = config, running, unrecorded
            self._applied.set()
            self._dropped = {url: it for url, it in known.items() if url not in running}
            self.engines[:] = [it.engine for it in running.values()]
            self.links[:] = [engine.link for engine in self.engines]
            for name in self.routes.keys() - routes.keys():
                del self.routes[name]
            self.routes.update(routes)
            for name, namespace in config.served_namespaces.items():
                routes[name].policy = namespace.policy(name)
            self.on_change()

    async def close(self) -> None:
        await self._loops.stop()
        await _stop((self._dropped | self._running).values())

    def announce(self) -> None:
        """Log the state of each store at start-up.

        It is called last, so that a start that fails logs only its error.
        """
        for url, (engine, heartbeat) in self._running.items():
            link = engine.link
            if not link.up:
                log.error("store_down", extra={"store": link.name, "cause": link.cause})
            if heartbeat.opened and (path := sqlite_path(url)):
                about = {"path": str(path), "new": heartbeat.opened.created}
                log.info("store_file", extra={"store": link.name, **about})

    def can_serve(self) -> bool:
        """Whether any store has ever answered, or Redis has copies from one."""
        return any(link.identity or link.trust.copies.name for link in self.links)

    def troubles(self) -> list[str]:
        """A line for each store that cannot grant keys, or should not. Any thread may ask."""
        return [f"store {link.name} {it}" for link in self.links[:] if (it := _trouble(link))]

    async def _start_stores(
        self, config: Config, known: Mapping[str, _RunningStore]
    ) -> dict[str, _RunningStore]:
        """Shards start last, so that a changed count is refused before their schemas are made."""
        names = {url: name for url, name in store_urls(config).items() if url not in known}
        shards = [url for url in names if shard_count(url) > 1 and url != config.store_url]
        started: dict[str, _RunningStore] = {}

        async def start(urls: list[str]) -> None:
            starts = [self._start_store(config, url, names[url]) for url in urls]
            outcomes = await asyncio.gather(*starts, return_exceptions=True)
            pairs = zip(urls, outcomes, strict=True)
            started.update({url: it for url, it in pairs if isinstance(it, _RunningStore)})
            for outcome in outcomes:
                if isinstance(outcome, BaseException):
                    raise outcome

        try:
            await start([url for url in names if url not in shards])
            notes = {**known, **started}[config.store_url].engine.link.notes
            for name, namespace in config.served_namespaces.items():
                if namespace.home in (None, config.region):
                    require_same_count(notes, name, namespace.shards)
            await start(shards)
        except BaseException:
            await _stop(started.values())
            raise
        return started

    async def _start_store(self, config: Config, url: str, name: str) -> _RunningStore:
        namespace, is_shard, _ = name.partition("/")
        timers = self._timers[namespace] if is_shard else Timers()
        try:
            store = self._given.get(url) or store_for(url, self._timings, self._pools)
            store = sealed(store, self._keyring)
            stops = config.on_store_loss == "stop"
            lookout = Lookout(
                store, url, self._front, self._timings, self._machine, stops_on_loss=stops
            )
            link = StoreLink(name, lookout, self._observer, timers)
            heartbeat = Heartbeat(link)
            await heartbeat.start()
        except ConfigError as error:
            setting = "" if name == MAIN else f"namespaces.{namespace}."
            raise ConfigError(f"{setting}{error}") from None
        instance = link.instance

        def on_refresh() -> None:
            # Routes depend on the main store's notes, but on another only for which store it is.
            nonlocal instance
            if url == config.store_url or link.instance != instance:
                instance = link.instance
                self.on_change()

        link.on_refresh = on_refresh
        return _RunningStore(Engine(link, self._front_calls, self._observer), heartbeat)

    def _plan(self, config: Config, running: Mapping[str, _RunningStore]) -> dict[str, Route]:
        """A route for each namespace. One that has not moved keeps the route that it has."""
        routes = {}
        for name, namespace in config.served_namespaces.items():
            remote = namespace.home if namespace.home != config.region else None
            links = [running[url].engine.link for url in urls_of(config, name)]
            placement = _placement(namespace, links)
            route = self.routes.get(name)
            if route is None or (route.links, route.placement) != (links, placement):
                shards = tuple(Shard(running[url].engine) for url in urls_of(config, name))
                route = Route(namespace.policy(name), shards, remote, placement)
            routes[name] = route
        return routes

    async def _record_changes(
        self, config: Config, running: Mapping[str, _RunningStore], routes: Mapping[str, Route]
    ) -> list[Route]:
        """Note new and moved routes in the main store. Returns those not yet noted."""
        main = running[config.store_url].engine.link
        changed = [route for route in routes.values() if route not in self.routes.values()]
        if self._config is None:
            return await _record(main, config, changed)
        if changed or self.routes.keys() != routes.keys():
            for link in (main, *(link for route in changed for link in route.links)):
                if not link.up:
                    raise ConfigError(f"store {link.name} is down: {link.cause}")
        if await _record(main, config, changed):
            raise ConfigError("store: the change could not be noted in the main store")
        return [route for route in self._unrecorded if route in routes.values()]

    async def _catch_up(self) -> None:
        """Keep trying to note the routes that could not be noted while a store was down."""
        reported = ""
        while True:
            await asyncio.sleep(self._timings.heartbeat_while_down)
            if self._config is None or not self._unrecorded:
                self._applied.clear()
                await self._applied.wait()
                continue
            async with self._changing:
                # One at a time, so that a move that lacks its confirmation holds up no other.
                for route in self._unrecorded[:]:
                    try:
                        if not await _record(self.links[0], self._config, [route]):
                            self._unrecorded.remove(route)
                    except ConfigError as error:
                        if str(error) not in reported:
                            reported += str(error)
                            about = {"namespace": route.policy.namespace, "cause": str(error)}
                            log.error("namespace_closed", extra=about)
                    self.on_change()


async def _record(main: StoreLink, config: Config, routes: list[Route]) -> list[Route]:
    """Confirm the shards that can be. Returns the routes that are not yet noted in full."""
    reached = [(r, shard) for r in routes for shard in r.shards if shard.engine.link.identity]
    if main.up:
        with contextlib.suppress(StoreError):
            await record_key_spaces(main, routes, config.confirm_move)
            await forget_unwatched(main, config.served_namespaces, config.peers)
            for _, shard in reached:
                shard.confirmed = True
            counts = Counter(route for route, _ in reached)
            return [route for route in routes if counts[route] < len(route.shards)]
    for route, shard in reached:
        shard.confirmed |= was_served_here(main, route, shard.engine.link)
    return routes


async def _stop(stores: Iterable[_RunningStore]) -> None:
    await asyncio.gather(*[store.stop() for store in stores])


def _trouble(link: StoreLink) -> str:
    if link.finding:
        return "has lost writes"
    if link.trust.clock.jump:
        return "has a clock that leapt ahead"
    if not link.up:
        return "is down"
    return "is being checked" if link.view.refusal else ""


def _placement(namespace: NamespaceConfig, links: list[StoreLink]) -> Placement:
    if namespace.home:
        return Home(namespace.home)
    if namespace.regional or namespace.store is None:
        return Regional()
    return shared_store(links)
