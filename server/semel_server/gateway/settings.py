"""The gateway's settings, and the combinations that are refused. See also `route_settings`."""

from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PositiveInt,
    model_validator,
)
from yarl import URL

from semel_server.config.model import Address, Listed, Lowered, Name, is_loopback, split_address
from semel_server.core.limits import MIB
from semel_server.gateway.reconciling.settings import NO_SECRET, Secret
from semel_server.gateway.route_settings import (
    OTHER,
    ProtectionSettings,
    RouteSettings,
    check_routes,
)
from semel_server.gateway.setting_types import Commas, Text, Timeout, Token

_CALLERS = ("caller_header", "caller_jwt", "caller_api_key", "single_tenant")


def _origin(text: str) -> str:
    """Validate the upstream's URL. The error never quotes it, since it may hold a password."""
    try:
        url = URL(text if "://" in text else f"http://{text}")
        plain = url.host and url.port and url.raw_path_qs in ("", "/") and "@" not in text
    except ValueError:
        plain = False
    if not plain or url.scheme not in ("http", "https", "grpc", "grpcs"):
        raise ValueError(
            "must be a scheme, host and port, such as http://127.0.0.1:3000 or grpc://127.0.0.1:9090"
        )
    return str(url.origin())


def _key_source(text: str) -> str:
    if "://" in text:
        url = URL(text)
        local = url.scheme == "http" and is_loopback(f"{url.host_subcomponent}:{url.port}")
        if not url.host or not (url.scheme == "https" or local):
            raise ValueError("must be a file or an https:// address")
    return text


Network = Annotated[
    IPv4Network | IPv6Network, BeforeValidator(lambda text: ip_network(str(text), strict=False))
]


class GatewaySettings(ProtectionSettings):
    listen: Address = "127.0.0.1:8080"
    ops_listen: Address = "127.0.0.1:9465"
    listen_cert: Path | None = None
    listen_key: Path | None = None
    upstream: Annotated[str, AfterValidator(_origin)]
    upstream_ca: Path | None = None
    upstream_cert: Path | None = None
    upstream_key: Path | None = None
    descriptors: Path | None = None
    address: Text | None = None
    namespace: Name | None = None
    embedded: Address | None = None
    caller_header: Token | None = None
    caller_api_key: Token | None = None
    caller_jwt: Annotated[Text, AfterValidator(_key_source)] | None = None
    jwt_issuer: Text | None = None
    jwt_audience: Annotated[list[Text], Listed] = Field(default=[])
    jwt_claim: Annotated[list[Text], Commas, Field(min_length=1)] = Field(default=["sub"])
    trusted_proxies: Annotated[list[Network], Commas] = Field(default=[])
    client_timeout: Timeout = 30.0
    record_timeout: Timeout = 60.0
    reconcile_secret: Secret | None = None
    reconciler_token: Secret | None = None
    reconcile_interval: Timeout = 10.0
    max_connections: PositiveInt = 1024
    max_buffered: ByteSize = ByteSize(128 * MIB)
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Lowered] = "info"
    routes: dict[Name, RouteSettings] = Field(default={})

    def protection(self, route: RouteSettings) -> ProtectionSettings:
        """The route's own values, and for the rest those at the top of the file."""
        own = route.model_fields_set
        if own & {"key_header", "key"}:  # Either replaces the other.
            own = own | {"key_header", "key"}
        return ProtectionSettings.model_construct(
            **{n: getattr(route if n in own else self, n) for n in ProtectionSettings.model_fields}
        )

    @property
    def protections(self) -> dict[str, ProtectionSettings]:
        """Each route's settings by name, in the file's order, and last those for other requests."""
        return {name: self.protection(route) for name, route in self.routes.items()} | {OTHER: self}

    @property
    def is_grpc(self) -> bool:
        return self.upstream.startswith("grpc")

    @property
    def believed(self) -> list[IPv4Network | IPv6Network]:
        """The peers whose caller header and X-Forwarded-* count."""
        if self.trusted_proxies or not is_loopback(self.listen):
            return self.trusted_proxies
        # Only here, because a service mesh delivers everybody's requests from loopback.
        return [IPv4Network("127.0.0.0/8"), IPv6Network("::1")]

    @property
    def reconciled(self) -> dict[str, tuple[str, float]]:
        """For each operation that has a reconciler: its URL, and the age of doubt that it takes."""
        return {
            it.operation: (it.reconcile_url, it.reconcile_older_than)
            for it in self.protections.values()
            if it.protect and it.operation and it.reconcile_url
        }

    @property
    def embeds_server(self) -> bool:
        return self.embedded is not None and self.address is None

    @model_validator(mode="after")
    def _check_caller(self) -> Self:
        if sum(bool(getattr(self, name)) for name in _CALLERS) != 1:
            raise ValueError(
                "say whose key it is, with exactly one of --caller-header, --caller-jwt,"
                " --caller-api-key and --single-tenant"
            )
        if self.caller_header and self.caller_header.lower() in ("authorization", "cookie"):
            raise ValueError(
                "caller_header: names an account's id, and a credential would be stored; use"
                " --caller-jwt or --caller-api-key"
            )
        if self.caller_header and not self.believed:
            raise ValueError(
                "caller_header: beyond loopback anyone could send it; name the proxies that set it"
                " in --trusted-proxies"
            )
        if self.caller_api_key and self.caller_api_key.lower() == "cookie":
            raise ValueError("caller_api_key: cookies change between two tries of one request")
        if self.caller_jwt and not (self.jwt_issuer and self.jwt_audience):
            raise ValueError("caller_jwt needs --jwt-issuer and --jwt-audience")
        for name in ("jwt_issuer", "jwt_audience", "jwt_claim"):
            if name in self.model_fields_set and not self.caller_jwt:
                raise ValueError(f"{name} needs --caller-jwt")
        return self

    @model_validator(mode="after")
    def _check_addresses(self) -> Self:
        for side in ("listen", "upstream"):
            if (getattr(self, f"{side}_cert") is None) != (getattr(self, f"{side}_key") is None):
                raise ValueError(f"{side}_cert and {side}_key must be set together")
        upstream = URL(self.upstream)
        if (self.upstream_ca or self.upstream_cert) and upstream.scheme not in ("https", "grpcs"):
            raise ValueError("upstream_ca and upstream_cert need an https:// or grpcs:// upstream")
        if self.descriptors and not self.is_grpc:
            raise ValueError("descriptors: needs a grpc:// or grpcs:// upstream")
        host, port = split_address(self.listen)
        if port == upstream.port and (
            upstream.host == host
            or (host in ("0.0.0.0", "::") and upstream.host in ("localhost", "127.0.0.1"))
            or {host, upstream.host} == {"localhost", "127.0.0.1"}
        ):
            raise ValueError("upstream: this is the gateway's own address; change --listen")
        if self.embeds_server and not is_loopback(self.listen):
            raise ValueError(
                "listening beyond loopback needs a server's --address: gateways that each had"
                " their own file would each grant the same key"
            )
        return self

    @model_validator(mode="after")
    def _check_routes(self) -> Self:
        routes = {name: self.protection(route) for name, route in self.routes.items()}
        check_routes(self, routes, is_grpc=self.is_grpc)
        if self.reconciled and self.reconcile_secret is None:
            raise ValueError(f"reconcile_url: {NO_SECRET}")
        bodies = [it.max_body for it in self.protections.values() if it.protect]
        if self.max_buffered < (least := 4 * max(MIB, *bodies)):
            raise ValueError(f"max_buffered: must be {least:,} bytes or more")
        return self
