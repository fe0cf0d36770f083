"""An HTTP request's two fingerprints. Both are stored formats (client-formats.md)."""

import json
from collections.abc import Collection, Sequence
from hashlib import sha256
from urllib.parse import parse_qsl

import msgspec

from semel._middleware.http import bodies, json_rpc
from semel._middleware.http.codings import codings
from semel._middleware.http.request import Field, Request, by_name
from semel._values.fingerprints import Fingerprints
from semel.fingerprint import canonical_json, parse_pointers

COMPARED_HEADERS = frozenset({"content-range", "content-type", "host", "x-http-method-override"})
UPLOAD_HEADERS = "upload-"
"""The prefix of the headers that describe a resumable upload's file, whose body may be empty."""

_encode = msgspec.json.Encoder(order="sorted").encode


def path_fingerprints(request: Request) -> Fingerprints:
    """The fingerprints under `key_only`, which compares nothing but the path."""
    return Fingerprints("http-key", "http-key2-" + text_fingerprint(request.route_path))


def fingerprints(
    request: Request,
    body: bytes,
    content: bytes | None,
    compared_headers: Collection[str],
    ignored_headers: Collection[str],
    ignore_fields: Sequence[str],
) -> Fingerprints:
    """Return a request's basic and strict fingerprints.

    `body` is as it was sent. `content` has its encoding undone, or is None if that failed.
    """
    content_type = request.header("content-type") or ""
    line = [request.method, *request.target()]
    sent = decoded = _body_value(content_type, body, ignore_fields)
    if content is None:
        layers = ",".join(codings(request.header("content-encoding") or ""))
        decoded = (f"encoded:{layers}", sha256(body).hexdigest())
    elif content is not body:
        decoded = _body_value(content_type, content, ignore_fields)
    headers = _header_values(request, compared_headers)
    if request.credential:
        headers.setdefault("authorization", request.credential)
    basic = "http-" + text_fingerprint([*line, sent])
    plain = "http2-" + text_fingerprint([*line, decoded, headers])

    # Uploads, JSON-RPC and GraphQL have their own rules. Records from before them hold `plain`.
    uploads = [n for n in request.header_names(UPLOAD_HEADERS) if n not in ignored_headers]
    call = _call_value(request, content_type, content, ignore_fields) if content else None
    if not (uploads or call):
        return Fingerprints(basic, plain)
    headers |= _header_values(request, uploads)
    strict = "http2-" + text_fingerprint([*line, call or decoded, headers])
    return Fingerprints(basic, strict, "" if strict == plain else plain)


def text_fingerprint(value: object) -> str:
    """`value_fingerprint` for a value with only text in it, which needs no copy to be canonical."""
    return "v1:" + sha256(_encode(value)).hexdigest()


def _header_values(request: Request, names: Collection[str]) -> dict[str, str]:
    return {name: value for name in names if (value := _header_value(request, name))}


def _header_value(request: Request, name: str) -> str:
    if name == "host":
        return request.host_name()
    if not (value := request.header(name)):
        return ""
    if name == "content-type":
        return bodies.media_type(value)
    # Servers differ in the spaces with which they join repeated headers.
    value = ",".join(part.strip(" \t") for part in value.split(","))
    return value.lower() if name in COMPARED_HEADERS else value


def _call_value(
    request: Request, content_type: str, content: bytes, ignore_fields: Sequence[str]
) -> Field | None:
    """The value of a JSON-RPC or GraphQL call, less what its client changes between tries."""
    if request.json_rpc_id is not None:
        # It is marked, or it would equal the same call sent as a notification, which has no id.
        ignored = [*ignore_fields, *json_rpc.NOT_COMPARED]
        return "json-rpc", _body_value(content_type, content, ignored)
    if b'"persistedQuery"' in content and _has_query_and_its_hash(content):
        return _body_value(content_type, content, [*ignore_fields, "/query"])
    return None


def _has_query_and_its_hash(content: bytes) -> bool:
    """Whether a GraphQL call has both a persisted query's text and the hash of that text.

    Apollo adds a persisted query's text when the server asks. A retry has only the hash.
    """
    try:
        call = json.loads(content)
        digest = sha256(call["query"].encode()).hexdigest()
        return bool(digest == call["extensions"]["persistedQuery"]["sha256Hash"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False


def _body_value(content_type: str, body: bytes, ignore_fields: Sequence[str]) -> Field:
    try:
        parsed = _parsed_body(content_type, body, ignore_fields) if body else None
    except ValueError:
        parsed = None  # Malformed content is the app's to judge. Its bytes still identify it.
    return parsed or ("bytes", sha256(body).hexdigest())


def _parsed_body(content_type: str, body: bytes, ignore_fields: Sequence[str]) -> Field | None:
    media_type = bodies.media_type(content_type)
    if bodies.is_json(media_type):
        canonical = canonical_json(body, ignore_fields, max_bytes=len(body))
        return "json", sha256(canonical).hexdigest()
    fields: Sequence[Field]
    if media_type == bodies.URLENCODED:
        text = body.decode("latin-1")
        fields = parse_qsl(text, keep_blank_values=True, strict_parsing=True, encoding="latin-1")
    elif media_type == bodies.MULTIPART:
        fields = [
            (part.name, (by_name(part.headers), sha256(part.content).hexdigest()))
            for part in bodies.multipart_parts(content_type, body)
        ]
    else:
        return None
    paths = parse_pointers(ignore_fields)
    ignored = {path[0].encode().decode("latin-1") for path in paths if len(path) == 1}
    return "form", by_name([field for field in fields if field[0] not in ignored])
