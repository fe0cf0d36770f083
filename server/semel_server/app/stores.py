"""Which stores a configuration names."""

from semel_server.config import Config
from semel_server.core.errors import ConfigError
from semel_server.stores.shards import shard_urls

MAIN = "main"


def urls_of(config: Config, name: str) -> list[str]:
    """The stores of a namespace in id order, or the main store if another region decides it."""
    namespace = config.served_namespaces[name]
    if namespace.home not in (None, config.region):
        return [config.store_url]
    url = config.store_url if namespace.store is None else namespace.store
    return shard_urls(url, name, namespace.shards)


def store_urls(config: Config) -> dict[str, str]:
    """Each store that this region uses, by URL, with a name for it.

    That is "main", or the store's first namespace, or for a shard such as "events/3".
    """
    names = {config.store_url: MAIN}
    for name in config.served_namespaces:
        urls = urls_of(config, name)
        for number, url in enumerate(urls):
            names.setdefault(url, f"{name}/{number}" if len(urls) > 1 else name)
    return names


def local_urls_of(config: Config, name: str) -> list[str]:
    """As `urls_of`, for a name that an operator gave."""
    namespace = config.served_namespaces.get(name)
    if namespace is None:
        raise ConfigError(f"namespace {name[:63]!a} is not configured; give the servers' --config")
    if namespace.home not in (None, config.region):
        raise ConfigError(f"the home of namespace {name} is region {namespace.home}")
    return urls_of(config, name)
