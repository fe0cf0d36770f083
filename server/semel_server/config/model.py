"""Every setting, its default, and the combinations that are refused."""

import ipaddress
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    model_validator,
)

from semel_server.config.spans import parse_span
from semel_server.core import limits
from semel_server.core.commands import Policy

DEFAULT_NAMESPACE = "default"
DEFAULT_STORE = "sqlite:///semel.db"
EVERY_NAMESPACE = "*"

MAX_SHARDS = 256
_DEFAULTS = Policy(DEFAULT_NAMESPACE)


def split_address(address: str) -> tuple[str, int]:
    """The host and port of "host:port" or "[::1]:port". ":port" means every interface."""
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]*)):([0-9]{1,5})", address)
    if match is None or int(match[3]) > 65535:
        raise ValueError('must be a host and a port, such as "127.0.0.1:50051"')
    return match[1] or match[2] or "0.0.0.0", int(match[3])


def is_loopback(address: str) -> bool:
    return is_loopback_host(split_address(address)[0])


def is_loopback_host(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _address(address: str) -> str:
    split_address(address)
    return address


def _matching(pattern: str, expectation: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must be {expectation}")
        return text

    return AfterValidator(check)


def _span(low: int, high: int, expectation: str) -> Callable[[object], int]:
    def check(text: object) -> int:
        span = parse_span(text)
        if not low <= span <= high:
            raise ValueError(f"must be {expectation}, not {text!r}")
        return span

    return check


def _enough_memory(size: int) -> int:
    if size < 128 * limits.MIB:
        raise ValueError(f'must be at least "128MiB", not {size:,} bytes')
    return size


Address = Annotated[str, AfterValidator(_address)]
Name = Annotated[
    str, _matching(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", "1 to 63 letters, digits, '.', '_' or '-'")
]
Digest = Annotated[
    str,
    _matching("[0-9A-Fa-f]{64}", "64 hex digits, as `semel token` prints"),
    AfterValidator(str.lower),
]
Lowered = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)
Listed = BeforeValidator(lambda items: [items] if isinstance(items, str) else items)
CommaSeparated = BeforeValidator(
    lambda items: items.split(",") if isinstance(items, str) else items
)
Span = Annotated[int, BeforeValidator(parse_span)]
Lease = Annotated[int, BeforeValidator(_span(limits.MIN_LEASE, limits.MAX_LEASE, "100ms to 24h"))]
Retention = Annotated[
    int, BeforeValidator(_span(limits.MIN_RETENTION, limits.FOREVER, "1s or more"))
]
# Kubernetes writes "512Mi".
Memory = Annotated[
    ByteSize,
    BeforeValidator(lambda size: re.sub("(?<=[iI])$", "B", str(size).strip())),
    AfterValidator(_enough_memory),
]


class _Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, str_strip_whitespace=True, hide_input_in_errors=True
    )


class NamespaceConfig(_Section):
    lease: Lease = _DEFAULTS.lease
    retention: Retention = _DEFAULTS.retention
    # The most that a Claim may ask for. Unset: `retention`.
    max_retention: Retention | None = None
    tombstone: Span = _DEFAULTS.tombstone
    cache: Span = _DEFAULTS.cache
    on_unknown: Annotated[Literal["retry", "hold"], Lowered] = "retry"
    regional: bool = False
    home: Name | None = None
    store: str | None = Field(default=None, repr=False)
    shards: Annotated[int, Field(ge=1, le=MAX_SHARDS)] = 1

    def policy(self, name: str) -> Policy:
        hold = self.on_unknown == "hold"
        longest = self.max_retention or self.retention
        return Policy(name, self.lease, self.retention, self.tombstone, self.cache, hold, longest)

    @model_validator(mode="after")
    def _check_retention(self) -> Self:
        if self.max_retention is not None and self.max_retention < self.retention:
            raise ValueError("max_retention must be at least retention")
        return self


class RegionConfig(_Section):
    address: Address
    # Whom to trust for the region's certificate. Unset: tls_client_ca, or else the system's roots.
    tls_ca: Path | None = None


class CallerConfig(_Section):
    token_sha256: Annotated[list[Digest], Listed, Field(min_length=1)]
    namespaces: Annotated[list[str], Listed, Field(min_length=1)]
    role: Annotated[Literal["support", "reconciler", "read", "write", "admin"], Lowered]


class Config(_Section):
    listen: Address = "127.0.0.1:50051"
    ops_listen: Address = "127.0.0.1:9464"
    store: str | None = Field(default=None, repr=False)
    redis: str | None = Field(default=None, repr=False)
    # The first key encrypts, and any of them decrypts. A variable separates them with commas.
    encryption_keys: Annotated[list[str], CommaSeparated] = Field(default=[], repr=False)
    insecure: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Lowered] = "info"
    region: Name | None = None
    # Codes, separated by commas, that each allow one namespace to change its home or store.
    confirm_move: str = ""
    on_store_loss: Annotated[Literal["stop", "continue"], Lowered] = "stop"
    # Unset: the container's, if it has one.
    memory_limit: Memory | None = None
    regions: dict[Name, RegionConfig] = {}
    namespaces: dict[Name, NamespaceConfig] = {}
    callers: dict[Name, CallerConfig] = {}

    @property
    def store_url(self) -> str:
        return DEFAULT_STORE if self.store is None else self.store

    @property
    def served_namespaces(self) -> dict[str, NamespaceConfig]:
        """The configured namespaces, and `default` too unless `region` is set.

        With regions, every namespace has to say where its keys are decided.
        """
        implied = {} if self.region else {DEFAULT_NAMESPACE: NamespaceConfig()}
        return implied | self.namespaces

    @property
    def peers(self) -> dict[str, RegionConfig]:
        """The other regions. One file can list them all and serve in each."""
        return {name: region for name, region in self.regions.items() if name != self.region}

    @model_validator(mode="after")
    def _check_exposure(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("tls_cert and tls_key must be set together")
        if self.tls_client_ca and not self.tls_cert:
            raise ValueError("tls_client_ca needs tls_cert and tls_key")
        if not is_loopback(self.listen):
            if self.store is None:
                raise ValueError(
                    "listening beyond loopback needs an explicit --store: replicas that each had"
                    " their own file would each grant the same key"
                )
            if not self.insecure and not (self.tls_cert and self.callers):
                raise ValueError(
                    "listening beyond loopback needs TLS (--tls-cert, --tls-key) and [callers], or"
                    " --insecure behind a service mesh"
                )
        for name, peer in self.peers.items():
            if not (self.tls_cert or self.insecure or is_loopback(peer.address)):
                raise ValueError(
                    f"regions.{name}: forwarding beyond loopback needs TLS (--tls-cert, --tls-key),"
                    " or --insecure behind a service mesh"
                )
        return self

    @model_validator(mode="after")
    def _check_placement(self) -> Self:
        if self.regions and not self.region:
            raise ValueError("regions: set `region` to this server's own region")
        for name in self.peers:
            if self.region and name.lower() == self.region.lower():
                raise ValueError(f"region: {self.region!r} differs from [regions.{name}] in case")
        if not self.served_namespaces:
            raise ValueError("with `region` set, at least one namespace must be configured")
        for name, namespace in self.namespaces.items():
            where = f"namespaces.{name}"
            if namespace.home and namespace.regional:
                raise ValueError(f"{where}: `home` and `regional` exclude each other")
            if self.region and not (namespace.home or namespace.regional or namespace.store):
                raise ValueError(
                    f"{where}: with `region` set, choose `regional = true`, `home` or `store`"
                )
            if namespace.home and not self.region:
                raise ValueError(f"{where}.home: set `region` to this server's own region")
            if namespace.home not in (None, self.region, *self.regions):
                raise ValueError(f"{where}.home: there is no [regions.{namespace.home}]")
        return self

    @model_validator(mode="after")
    def _check_callers(self) -> Self:
        owners: dict[str, str] = {}
        for name, caller in self.callers.items():
            for namespace in caller.namespaces:
                if namespace != EVERY_NAMESPACE and namespace not in self.served_namespaces:
                    raise ValueError(f"callers.{name}.namespaces: {namespace!r} is not configured")
            for digest in caller.token_sha256:
                if owners.setdefault(digest, name) != name:
                    raise ValueError(
                        f"callers.{name}: shares a token with callers.{owners[digest]}"
                    )
        return self
