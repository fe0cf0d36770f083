"""Every setting of the gateway, its default, and the combinations that are refused."""

import re
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import unquote

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PositiveInt,
    model_validator,
)
from yarl import URL

from semel_server.config.model import Address, Listed, Lowered, Name, is_loopback, split_address
from semel_server.config.spans import parse_span
from semel_server.core.limits import DAY, MIB, SECOND

_CALLERS = ("caller_header", "caller_jwt", "caller_api_key", "single_tenant")


def _seconds(text: object) -> float:
    return parse_span(text) / SECOND


def _items(text: object) -> object:
    return text.replace(",", " ").split() if isinstance(text, str) else text


def _token(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", text):
        raise ValueError(f"must be a name of letters, digits, '-' and '_', not {text!r}")
    return text


def _origin(text: str) -> str:
    """The text is never quoted, since a URL may hold a password."""
    try:
        url = URL(text if "://" in text else f"http://{text}")
        plain = url.host and url.port and url.raw_path_qs == "/" and "@" not in text
    except ValueError:
        plain = False
    if not plain or url.scheme not in ("http", "https"):
        raise ValueError("must be a scheme, host and port, such as http://127.0.0.1:3000")
    return str(url.origin())


def _key_source(text: str) -> str:
    if "://" in text:
        url = URL(text)
        local = url.scheme == "http" and is_loopback(f"{url.host_subcomponent}:{url.port}")
        if not url.host or not (url.scheme == "https" or local):
            raise ValueError("must be a file or an https:// address")
    return text


def _path_expression(path: str) -> str:
    segments = [segment for segment in path.split("/") if segment]
    rest = "(/.*)?" if segments[-1:] == ["*"] else ""
    expression = ""
    for segment in segments[:-1] if rest else segments:
        if re.fullmatch(r"\{\w+\}|:\w+", segment):
            expression += "/[^/]+"
        elif re.search(r"[*?{}<>()\[\]^$#]", segment):
            raise ValueError("may have {name} for one whole segment, and end in /* for any rest")
        else:
            expression += "/" + re.escape(unquote(segment))
    return expression + rest


def _path(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError('must start with "/"')
    _path_expression(path)
    return path


Commas = BeforeValidator(_items)
Seconds = Annotated[float, BeforeValidator(_seconds)]
Timeout = Annotated[Seconds, Field(gt=0, le=DAY / SECOND)]
Text = Annotated[str, Field(min_length=1)]
Token = Annotated[str, AfterValidator(_token)]
Network = Annotated[
    IPv4Network | IPv6Network, BeforeValidator(lambda text: ip_network(str(text), strict=False))
]
Status = Annotated[int, Field(ge=200, le=599)]
Verdict = Annotated[Literal["store", "retryable", "unknown"], Lowered]


class Protection(BaseModel):
    """How requests are protected. The top of the file has the values that routes start from."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, str_strip_whitespace=True, hide_input_in_errors=True
    )

    protect: bool = True
    observe: bool = False
    operation: Text | None = None
    on_unknown: Annotated[Literal["retry", "hold"] | None, Lowered] = None
    methods: Annotated[list[Token], Commas, Field(min_length=1)] | None = None
    required: bool = False
    public: bool = False
    single_tenant: bool = False
    key_header: Token | None = None
    key: Text | None = None
    key_only: bool = False
    ignore_fields: Annotated[list[str], Commas] = []
    compare_headers: Annotated[list[Token], Commas] = []
    ignore_headers: Annotated[list[Token], Commas] = []
    classify: dict[Status, Verdict] = {}
    wait: Seconds = 0.0
    lease: Seconds | None = None
    retention: Seconds | None = None
    challenge: Text | None = None
    max_body: Annotated[ByteSize, Field(gt=0)] = ByteSize(MIB)
    upstream_timeout: Timeout = 60.0


class RouteSettings(Protection):
    path: Annotated[str, AfterValidator(_path)]

    @property
    def expression(self) -> str:
        """A regular expression for the decoded paths that match."""
        return f"(?s){_path_expression(self.path)}/?"


class GatewaySettings(Protection):
    listen: Address = "127.0.0.1:8080"
    ops_listen: Address = "127.0.0.1:9465"
    listen_cert: Path | None = None
    listen_key: Path | None = None
    upstream: Annotated[str, AfterValidator(_origin)]
    upstream_ca: Path | None = None
    upstream_cert: Path | None = None
    upstream_key: Path | None = None
    address: Text | None = None
    namespace: Name | None = None
    embedded: Address | None = None
    caller_header: Token | None = None
    caller_api_key: Token | None = None
    caller_jwt: Annotated[Text, AfterValidator(_key_source)] | None = None
    jwt_issuer: Text | None = None
    jwt_audience: Annotated[list[Text], Listed] = []
    jwt_claim: Annotated[list[Text], Commas, Field(min_length=1)] = ["sub"]
    trusted_proxies: Annotated[list[Network], Commas] = []
    client_timeout: Timeout = 30.0
    max_connections: PositiveInt = 1024
    max_buffered: ByteSize = ByteSize(128 * MIB)
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Lowered] = "info"
    routes: dict[Name, RouteSettings] = {}

    def protection(self, route: RouteSettings) -> Protection:
        """The route's own values, and for the rest those at the top of the file."""
        own = route.model_fields_set
        if own & {"key_header", "key"}:  # Either replaces the other.
            own = own | {"key_header", "key"}
        return Protection.model_construct(
            **{n: getattr(route if n in own else self, n) for n in Protection.model_fields}
        )

    @property
    def believed(self) -> list[IPv4Network | IPv6Network]:
        """The peers whose caller header and X-Forwarded-* count."""
        if self.trusted_proxies or not is_loopback(self.listen):
            return self.trusted_proxies
        # Only here, because a service mesh delivers everybody's requests from loopback.
        return [IPv4Network("127.0.0.0/8"), IPv6Network("::1")]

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
        if (self.upstream_ca or self.upstream_cert) and upstream.scheme != "https":
            raise ValueError("upstream_ca and upstream_cert need an https:// upstream")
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
        every = {f"routes.{name}.": self.protection(it) for name, it in self.routes.items()}
        protected = {where: it for where, it in ({"": self} | every).items() if it.protect}
        if not protected:
            raise ValueError("protect: false everywhere, so set it to true in some [routes.NAME]")
        operations = [it.operation for it in protected.values()]
        for where, it in protected.items():
            if it.operation is None:
                raise ValueError(f"{where}operation: must be set, to a name for this service")
            if it.on_unknown is None:
                raise ValueError(
                    f'{where}on_unknown: must be "retry" if a request that may have taken effect is'
                    ' safe to run again, and "hold" if it is not'
                )
            if it.key_header and it.key:
                raise ValueError(f"{where}key_header and key exclude each other")
            if self.single_tenant and not it.single_tenant:
                raise ValueError(f"{where}single_tenant: nothing else names an account")
            if it.key_only and it is self:
                raise ValueError(
                    "key_only: belongs in a [routes.NAME] with the webhook's path, or any other"
                    " path's 2xx could take an event's key"
                )
            if it.key_only and operations.count(it.operation) > 1:
                raise ValueError(
                    f"{where}operation: a route that compares only the key needs one of its own,"
                    " or another route's key would replay here"
                )
            if self.max_buffered < (least := 4 * max(it.max_body, MIB)):
                raise ValueError(f"max_buffered: must be {least:,} bytes or more")
        return self
