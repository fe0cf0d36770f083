"""How a namespace is cut into shards, and what each is called. This is a stored format."""

import re

# A shard's URL is its database's with this parameter at the end.
_SCHEMA = re.compile(r"[?&]semel_schema=(semel_[a-z0-9_]+_of_[0-9]+)$")
_QUERY = re.compile(r"\?\w+=")


def shard_of(record_id: bytes, count: int) -> int:
    """Goes by the first four bytes of the key's digest, which follow the namespace's prefix.

    So each shard is one range of a namespace's ids, and has a key in all of its scopes.
    """
    return int.from_bytes(record_id[4:8]) * count >> 32


def digests_of(number: int, count: int) -> range:
    """The values of those four bytes that belong to one shard."""
    return range(-(-(number << 32) // count), -(-((number + 1) << 32) // count))


def shard_urls(url: str, namespace: str, count: int) -> list[str]:
    """The URL of each of a namespace's stores, in id order. One shard is the database itself.

    The count is in each schema's name, so no schema is ever used with two counts.
    """
    if count == 1:
        return [url]
    name = re.sub("[^a-z0-9]", "_", namespace.lower())[:40]
    start = f"{url}&" if _QUERY.search(url) else f"{url.removesuffix('?')}?"
    return [f"{start}semel_schema=semel_{name}_{n}_of_{count}" for n in range(count)]


def split_shard_url(url: str) -> tuple[str, str]:
    """The database's URL, and the shard's schema. That is empty if the URL names no shard."""
    match = _SCHEMA.search(url)
    return (url[: match.start()], match[1]) if match else (url, "")


def shard_count(url: str) -> int:
    """How many shards there are, where a URL names one of them. Otherwise 1."""
    return int(split_shard_url(url)[1].rpartition("_")[2] or 1)
