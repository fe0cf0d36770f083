"""Redis URLs: `redis[s][+sentinel|+cluster]://[user:password@]host[:port],...[/name][/db]`."""

import re
import ssl
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from semel_server.core.errors import ConfigError
from semel_server.stores import urls

Address = tuple[str, int]

_SCHEME = re.compile(r"redis(s?)(?:\+(sentinel|cluster))?")
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?")
_PATHS = {
    "standalone": (r"(?P<db>[0-9]{0,5})", "redis://HOST:PORT/DB"),
    "sentinel": (
        r"(?P<name>[^/]+)(?:/(?P<db>[0-9]{1,5}))?",
        "redis+sentinel://HOST:PORT,HOST:PORT/MASTER_NAME/DB",
    ),
    "cluster": (r"(?P<db>0?)", "redis+cluster://HOST:PORT,HOST:PORT"),
}
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_check_hostname")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")


@dataclass(frozen=True)
class Location:
    """A parsed Redis URL: where to connect, and with which options."""

    topology: str
    # The server, the Sentinels, or some nodes of the Cluster.
    addresses: list[Address]
    master_name: str
    # Arguments for redis-py's connections. Those with `ssl_check_hostname` use TLS.
    options: dict[str, Any] = field(repr=False)
    sentinel_options: dict[str, Any] = field(repr=False)


def parse(url: str, setting: str) -> Location:
    """Parse a Redis URL, or raise ConfigError.

    Errors start with the name of the `setting`, and quote nothing from the URL.
    """
    scheme = _SCHEME.fullmatch(url.partition("://")[0])
    if scheme is None:
        raise ConfigError(
            f"{setting}: a Redis URL must start with redis://, redis+sentinel:// or"
            " redis+cluster://, or with rediss in place of redis for TLS"
        )
    secure, topology = bool(scheme[1]), scheme[2] or "standalone"
    pattern, form = _PATHS[topology]
    try:
        parts = urls.split(url)
        hosts, _, path = parts.place.partition("/")
        default_port = 26379 if topology == "sentinel" else 6379
        addresses = [_address(host.strip(), default_port) for host in hosts.split(",")]
        named = re.fullmatch(pattern, path.removesuffix("/"))
        if named is None or (topology == "standalone" and len(addresses) > 1):
            raise ValueError
    except ValueError:
        raise ConfigError(
            f"{setting}: the URL must have the form {form}; percent-encode any special characters"
            " in the password"
        ) from None

    # Not parse_qsl, which would turn a password's "+" into a space.
    pairs = (pair.partition("=") for pair in parts.query.split("&") if pair)
    given = {name: unquote(value) for name, _, value in pairs}
    allowed = _TLS_OPTIONS * secure + _SENTINEL_OPTIONS * (topology == "sentinel")
    if not given.keys() <= set(allowed):
        raise ConfigError(
            f"{setting}: the URL has a parameter that {scheme[0]}:// does not take; it takes"
            f" {', '.join(allowed) or 'none'}"
        )
    tls = _tls_options(given, setting) if secure else {}
    login = {"username": parts.user or None, "password": parts.password or None}
    sentinel_login = {name: given.get(f"sentinel_{name}") for name in login}
    return Location(
        topology,
        addresses,
        unquote(named.groupdict().get("name", "")),
        {**tls, **login, "db": int(named["db"] or 0)},
        {**tls, **sentinel_login},
    )


def _address(text: str, default_port: int) -> Address:
    match = _ADDRESS.fullmatch(text)
    if match is None or not 0 < (port := int(match[3] or default_port)) < 65536:
        raise ValueError
    return match[1] or match[2], port


def _tls_options(given: dict[str, str], setting: str) -> dict[str, Any]:
    check = given.get("ssl_check_hostname", "true").lower()
    if check not in ("true", "false"):
        raise ConfigError(f"{setting}: ssl_check_hostname must be true or false")
    files = {name: given.get(name) for name in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")}
    # Loaded now, because later a bad file would look like a Redis that is down.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        name = "ssl_ca_certs"
        if files[name]:
            context.load_verify_locations(files[name])
        name = "ssl_certfile and ssl_keyfile"
        if files["ssl_certfile"] or files["ssl_keyfile"]:
            context.load_cert_chain(files["ssl_certfile"] or "", files["ssl_keyfile"], password="")
    except OSError as error:
        raise ConfigError(f"{setting}: cannot load {name}: {error.strerror}") from None
    # Python 3.13 insists on extensions that some managed services' authorities leave out.
    relaxed = [ssl.VERIFY_X509_STRICT] if files["ssl_ca_certs"] else None
    return {**files, "ssl_check_hostname": check == "true", "ssl_exclude_verify_flags": relaxed}
