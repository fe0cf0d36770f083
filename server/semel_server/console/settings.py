"""Every setting of the console, the combinations that are refused, and its fixed timings."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, model_validator

from semel_server.config.model import Address, CommaSeparated, Lowered, is_loopback, split_address

_LOOPBACK_HOSTS = frozenset({"localhost", "127.0.0.1", "::1"})
_EVERY_INTERFACE = frozenset({"0.0.0.0", "::"})
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::[0-9]{1,5})?")


def host_name(host: str) -> str | None:
    """The name in a Host header, without its port. None if the header is malformed."""
    match = _HOST.fullmatch(host.lower())
    return match and (match[1] or match[2])


def _host(text: str) -> str:
    if name := host_name(text):
        return name
    raise ValueError("must be whole names, such as semel.example.com, with no https:// or *")


class ConsoleSettings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, str_strip_whitespace=True, hide_input_in_errors=True
    )

    listen: Address = "127.0.0.1:8090"
    ops_listen: Address | None = None
    address: str | None = None
    hosts: Annotated[list[Annotated[str, AfterValidator(_host)]], CommaSeparated] = []
    listen_cert: Path | None = None
    listen_key: Path | None = None
    insecure: bool = False
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Lowered] = "info"

    @property
    def known_hosts(self) -> frozenset[str]:
        own = {split_address(self.listen)[0].lower()} - _EVERY_INTERFACE
        return _LOOPBACK_HOSTS | own | set(self.hosts)

    @property
    def needs_callers(self) -> bool:
        """Whether others can reach the console, so that the server must ask for tokens.

        A console on loopback that has another name is reached through a proxy.
        """
        local = is_loopback(self.listen) and _LOOPBACK_HOSTS.issuperset(self.hosts)
        return not (local or self.insecure)

    @model_validator(mode="after")
    def _check_exposure(self) -> Self:
        if (self.listen_cert is None) != (self.listen_key is None):
            raise ValueError("listen_cert and listen_key must be set together")
        if not (is_loopback(self.listen) or self.listen_cert or self.insecure):
            raise ValueError(
                "listening beyond loopback needs TLS (--listen-cert, --listen-key), or --insecure"
                " behind a proxy that has it"
            )
        if split_address(self.listen)[0] in _EVERY_INTERFACE and not self.hosts:
            raise ValueError("hosts: name the console, as in --hosts semel.example.com")
        return self


@dataclass(frozen=True)
class ConsoleTimings:
    """The console's timeouts and intervals, in seconds. Tests pass in their own."""

    # For the call that starts every page. It reads nothing, so only silence takes this long.
    greeting: float = 10.0
    call: float = 20.0
    # How long a page waits for a search or an erasure before it shows how far that has come.
    patience: float = 0.4
    session: float = 12 * 3600.0
    certificate_check: float = 1.0
    drain: float = 10.0
