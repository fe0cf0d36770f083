"""Rules about header names, for HTTP headers and gRPC metadata alike."""

import re
from collections.abc import Collection
from functools import lru_cache

_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
# Whole names, since a header such as X-Refund-Request-Id is part of the result.
_OF_ONE_EXCHANGE = re.compile(
    r"""
    date | set-cookie2? | authentication-info | server-timing
    | (x-)?(amzn?-|ms-)?(request|correlation|trace|span)[-_]?id
    | trace(parent|state|response) | baggage | b3 | x-b3-.+ | sentry-trace | x-datadog-.+
    | x-cloud-trace-context | uber-trace-id | grpc-trace-bin | cf-ray
    | (x-)?rate-?limit(-.+)?
    | x-(runtime|(response|process|envoy-upstream-service)-time)
    """,
    re.VERBOSE | re.IGNORECASE,
)


@lru_cache(256)
def is_of_one_exchange(name: str) -> bool:
    """Whether a response header would be false, or a leak, in the answer to another request."""
    return _OF_ONE_EXCHANGE.fullmatch(name) is not None


def header_names(option: str, names: str | Collection[str]) -> frozenset[str]:
    """Check an option that names headers, and return the names in lower case."""
    listed = list(names) if isinstance(names, list | tuple | set | frozenset) else [names]
    for name in listed:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(f"{option} must name headers, such as X-Tenant, not {name!r}")
    return frozenset(str(name).lower() for name in listed)
