"""What a request's first line and headers must be for the gateway to pass it on (RFC 9112)."""

import re
from itertools import chain

from semel_server.gateway.headers import MAX_HEAD_BYTES, MAX_HEADERS, RawHeaders, values
from semel_server.gateway.problems import GatewayProblem, Refused

_HOST = re.compile(rb"[-A-Za-z0-9._~!$&'()*+,;=%:\[\]]*")
_ABSOLUTE = re.compile(rb"https?://([^/?#]+)/?(.*)", re.IGNORECASE | re.DOTALL)


def check_head(method: bytes, target: bytes, version: str, headers: RawHeaders) -> bytes:
    """Refuse the request, or return its path and query. A target's own host replaces `Host`."""
    size = len(b"".join(chain.from_iterable(headers))) + len(headers)
    if len(target) + size > MAX_HEAD_BYTES or len(headers) > MAX_HEADERS:
        raise head_too_large()
    hosts = values(headers, b"host")
    if len(hosts) > 1 or not (_HOST.fullmatch(hosts[0]) if hosts else version == "1.0"):
        raise Refused(GatewayProblem.MALFORMED, "Send one valid Host header.")
    if b",".join(values(headers, b"transfer-encoding")).lower() not in (b"", b"chunked"):
        raise Refused(GatewayProblem.MALFORMED, "The only transfer coding is chunked.")
    if method != b"CONNECT":
        if target.startswith(b"/"):
            return target
        if (absolute := _ABSOLUTE.fullmatch(target)) and _HOST.fullmatch(absolute[1]):
            headers[:] = [(b"host", absolute[1]), *(it for it in headers if it[0] != b"host")]
            return b"/" + absolute[2]
    raise Refused(GatewayProblem.MALFORMED, "Send a path, or an HTTP URL with no user name.")


def head_too_large() -> Refused:
    detail = f"A request may have {MAX_HEADERS} headers, in {MAX_HEAD_BYTES:,} bytes with its path."
    return Refused(GatewayProblem.HEADERS_TOO_LARGE, detail)


def asks_for_websocket(method: bytes, headers: RawHeaders) -> bool:
    framing = values(headers, b"content-length") + values(headers, b"transfer-encoding")
    upgrade = b",".join(values(headers, b"upgrade")).lower()
    return method == b"GET" and framing in ([], [b"0"]) and upgrade == b"websocket"
