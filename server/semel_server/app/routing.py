"""Opens the stores that a configuration names, and routes each namespace to its engine."""

from collections.abc import Mapping
from contextlib import AsyncExitStack

from semel_server.config import Config
from semel_server.config.model import NamespaceConfig
from semel_server.core.errors import ConfigError, StoreError
from semel_server.core.observer import Observer
from semel_server.core.timings import Timings
from semel_server.engine import Engine
from semel_server.engine.store_link import StoreLink
from semel_server.service.regions.agreement import forget_unwatched, shared_store
from semel_server.service.regions.moves import record_key_spaces
from semel_server.service.routes import Home, Placement, Regional, Route
from semel_server.stores import store_for
from semel_server.stores.base import Store
from semel_server.stores.redis.front import RedisFront

MAIN = "main"


def store_urls(config: Config) -> dict[str, str]:
    """Each URL that this region uses, with a name for it: "main", or its first namespace."""
    urls = {config.store_url: MAIN}
    for name, namespace in config.served_namespaces.items():
        if namespace.store is not None and namespace.home in (None, config.region):
            urls.setdefault(namespace.store, name)
    return urls


async def open_engines(
    config: Config,
    front: RedisFront | None,
    observer: Observer,
    given: Mapping[str, Store],
    cleanup: AsyncExitStack,
    timings: Timings,
) -> dict[str, Engine]:
    """An engine for each store's URL, the main one first. `given` stores stand in for URLs."""
    engines = {}
    for url, name in store_urls(config).items():
        try:
            store = given.get(url) or store_for(url, timings)
            await store.open()
        except ConfigError as error:
            raise ConfigError(f"{'' if name == MAIN else f'namespaces.{name}.'}{error}") from None
        cleanup.push_async_callback(store.close)
        link = StoreLink(name, store, observer, timings)
        try:
            await link.refresh()
        except StoreError as error:
            raise ConfigError(f"store: {error}") from None
        engines[url] = Engine(link, front, observer)
        cleanup.push_async_callback(engines[url].close)
    return engines


async def make_routes(config: Config, engines: Mapping[str, Engine]) -> dict[str, Route]:
    main = engines[config.store_url]
    routes = {}
    for name, namespace in config.served_namespaces.items():
        remote = namespace.home if namespace.home != config.region else None
        engine = main if remote or namespace.store is None else engines[namespace.store]
        routes[name] = Route(namespace.policy(name), engine, remote, _placement(namespace, engine))
    try:
        await record_key_spaces(main.link, routes.values(), config.confirm_move)
        await forget_unwatched(main.link, routes, config.peers)
    except StoreError as error:
        raise ConfigError(f"store: {error}") from None
    return routes


def _placement(namespace: NamespaceConfig, engine: Engine) -> Placement:
    if namespace.home:
        return Home(namespace.home)
    if namespace.regional or namespace.store is None:
        return Regional()
    return shared_store(engine.link)
