"""Over generated requests: a respelling always matches, and a change of meaning never does."""

import gzip
import json
import zlib
from dataclasses import dataclass, replace
from urllib.parse import quote, quote_plus

import brotli
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from semel._frameworks.asgi import request_of
from semel._frameworks.wsgi import WsgiIncoming
from semel._middleware.http.codings import zstd
from semel._middleware.http.fingerprints import text_fingerprint
from semel._middleware.http.rules import HttpRules
from semel.fingerprint import value_fingerprint

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
RULES = HttpRules(operation="shop", caller=print, on_unknown="hold", compare_headers=["X-Tenant"])
CODINGS = {"gzip": gzip.compress, "deflate": zlib.compress, "br": brotli.compress}
CODINGS |= {"zstd": zstd.compress, "identity": bytes}


@dataclass(frozen=True)
class Meaning:
    """What a client asks for. Two are the same call exactly if they are equal."""

    method: str
    path: tuple
    query: dict
    host: str | None
    content_range: str | None
    override: str | None
    tenant: str | None
    body: tuple  # the media type, and the content; JSON as text, so that 1 is not True


words = st.text('ab =&+%é"/;', max_size=3)
fields = st.dictionaries(words.filter(bool), st.lists(words, min_size=1, max_size=2), max_size=3)
documents = st.recursive(
    st.none() | st.booleans() | st.sampled_from([0, 1, -1, 2**53, 2**53 + 1]) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
).map(lambda value: json.dumps(value, sort_keys=True))
PARTS = {
    "method": st.sampled_from(["POST", "PUT", "PATCH", "DELETE"]),
    "path": st.lists(st.text("aAé %", min_size=1, max_size=2), max_size=3).map(tuple),
    "query": fields,
    "host": st.sampled_from([None, "a.example", "b.example", "a.example.b", "10.0.0.1.example"]),
    "content_range": st.sampled_from([None, "bytes 0-1/4", "bytes 2-3/4"]),
    "override": st.sampled_from([None, "PUT", "DELETE"]),
    "tenant": st.sampled_from([None, "a", "A", "PUT"]),
    "body": st.tuples(
        st.sampled_from(["application/json", "application/merge-patch+json"]), documents
    )
    | st.tuples(
        st.sampled_from(["application/x-www-form-urlencoded", "multipart/form-data"]), fields
    )
    | st.tuples(st.sampled_from(["text/plain", "image/png"]), st.binary(max_size=3)),
}
meanings = st.builds(Meaning, **PARTS)


def shuffled(random, items):
    return random.sample(list(items), len(items))


def pairs(random, by_name):
    return [(name, value) for name in shuffled(random, by_name) for value in by_name[name]]


def urlencoded(random, by_name):
    escape = random.choice([quote_plus, lambda text: quote(text, safe="")])
    return "&".join(f"{escape(name)}={escape(value)}" for name, value in pairs(random, by_name))


def reordered(random, value):
    if isinstance(value, dict):
        return {name: reordered(random, value[name]) for name in shuffled(random, value)}
    if isinstance(value, list):
        return [reordered(random, item) for item in value]
    return (
        float(value) if type(value) is int and abs(value) < 9 and random.random() < 0.5 else value
    )


def spell_body(random, media_type, content):
    parameters = random.choice(["", "; charset=utf-8", " ;v=1"])
    if media_type.endswith("json"):
        style = {"indent": random.choice([None, 2]), "ensure_ascii": random.random() < 0.5}
        content = json.dumps(reordered(random, json.loads(content)), **style).encode()
    elif media_type.endswith("urlencoded"):
        content = urlencoded(random, content).encode()
    elif media_type.startswith("multipart"):
        boundary = f"x{random.randrange(1000)}"
        parameters += f"; boundary={boundary}"
        part = '--{}\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'
        parts = [part.format(boundary, quote(n), v) for n, v in pairs(random, content)]
        content = ("".join(parts) + f"--{boundary}--\r\n").encode() if parts else b""
    return random.choice([str, str.upper, str.title])(media_type) + parameters, content


def identify(random, meaning):
    """Send the call as some client would, to some kind of server, and fingerprint it."""
    content_type, body = spell_body(random, *meaning.body)
    coding = random.choice(list(CODINGS))
    body = CODINGS[coding](body)
    host = meaning.host and random.choice([meaning.host, meaning.host.upper() + "."])
    host = host or random.choice(["10.0.0.1", "127.0.0.1", "[::1]"])
    headers = {
        "Host": host + random.choice(["", ":80", ":8443"]),
        "Content-Type": content_type,
        "Content-Encoding": coding,
        "Content-Range": meaning.content_range,
        "X-HTTP-Method-Override": meaning.override,
        "X-Tenant": meaning.tenant,
        "X-Request-Id": str(random.random()),
    }
    headers = {name: value for name, value in headers.items() if value}
    path = "/" + "/".join(meaning.path) + random.choice(["", "/"])
    query = urlencoded(random, meaning.query)
    if random.random() < 0.5:
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        scope = {"method": meaning.method, "path": path, "headers": raw}
        request = request_of(scope | {"query_string": query.encode()}, None)
    else:
        environ = {f"HTTP_{n.upper().replace('-', '_')}": v for n, v in headers.items()}
        environ |= {"CONTENT_TYPE": environ.pop("HTTP_CONTENT_TYPE"), "QUERY_STRING": query}
        environ |= {"REQUEST_METHOD": meaning.method, "PATH_INFO": path.encode().decode("latin-1")}
        request = WsgiIncoming(environ).request
    return RULES.fingerprints(request, body, RULES.content(request, body))


@seeded
@given(meanings, st.randoms(use_true_random=True))
def test_the_same_call_always_matches(meaning, random):
    first = identify(random, meaning)
    assert all(identify(random, meaning).matches(first) for _ in range(3))


@seeded
@given(meanings, st.sampled_from(sorted(PARTS)), st.data(), st.randoms(use_true_random=True))
def test_a_call_that_differs_in_any_part_never_matches(meaning, part, data, random):
    other = replace(meaning, **{part: data.draw(PARTS[part])})
    assume(other != meaning)
    assert not identify(random, other).matches(identify(random, meaning))


def test_the_strict_fingerprint_is_stable():
    headers = [(b"host", b"Shop.example:443"), (b"content-type", b"application/json")]
    request = request_of({"method": "POST", "path": "/pay", "headers": headers}, None)
    assert RULES.fingerprints(request, b'{"a":1}', b'{"a":1}').strict == (
        "http2-v1:e6a37ae3a3426ee66af972ef0612f3c421ea90d0e0d9adf1cf2e9f388fc3e144"
    )


@seeded
@given(
    st.recursive(
        st.text(),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
        max_leaves=5,
    )
)
def test_the_short_way_to_a_fingerprint_gives_the_specified_one(value):
    assert text_fingerprint(value) == value_fingerprint(value)
