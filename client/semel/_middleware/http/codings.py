"""Undoes a Content-Encoding within a limit, and reads Accept-Encoding."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable

import brotli  # type: ignore[import-untyped]

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MOST_LAYERS = 3
# 8 MiB is the largest window that HTTP allows (RFC 9659).
_ZSTD_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}
_REFUSED = re.compile(r"\s*q\s*=\s*0(\.0*)?\s*")


class Undecodable(Exception):
    """The bytes are not what their Content-Encoding says, or it names an unknown coding."""


class TooLarge(Undecodable):
    """The decoded content is over the limit. Decoding stopped at about that size."""


def codings(content_encoding: str) -> list[str]:
    """Return the codings in the order in which they were applied."""
    names = (name.strip().lower().removeprefix("x-") for name in content_encoding.split(","))
    return [name for name in names if name not in ("", "identity")]


def accepts(accept_encoding: str, coding: str) -> bool:
    """Whether an Accept-Encoding header allows a coding.

    A request that names no coding accepts none: in practice its sender cannot read one.
    """
    accepted = {}
    for entry in accept_encoding.lower().split(","):
        name, _, weight = entry.partition(";")
        accepted[name.strip().removeprefix("x-")] = not _REFUSED.fullmatch(weight)
    return accepted.get(coding, accepted.get("*", False))


def decode(body: bytes, content_encoding: str, limit: int) -> bytes:
    layers = codings(content_encoding) if body else []
    if len(layers) > _MOST_LAYERS or not all(layer in _DECODERS for layer in layers):
        raise Undecodable
    for layer in reversed(layers):
        try:
            body = _DECODERS[layer](body, limit + 1)
        except (OSError, EOFError, zlib.error, brotli.error, zstd.ZstdError):
            raise Undecodable from None
        if len(body) > limit:
            raise TooLarge
    return body


def _gzip(data: bytes, enough: int) -> bytes:
    return gzip.GzipFile(fileobj=io.BytesIO(data)).read(enough)


def _zstd(data: bytes, enough: int) -> bytes:
    return zstd.ZstdFile(io.BytesIO(data), options=_ZSTD_WINDOW).read(enough)


def _deflate(data: bytes, enough: int) -> bytes:
    decoder = zlib.decompressobj()
    content = decoder.decompress(data, enough)
    if len(content) < enough and (not decoder.eof or decoder.unused_data):
        raise Undecodable
    return content


def _brotli(data: bytes, enough: int) -> bytes:
    decoder = brotli.Decompressor()
    content: bytes = decoder.process(data, output_buffer_limit=enough)
    if len(content) < enough and not decoder.is_finished():
        raise Undecodable
    return content


_DECODERS: dict[str, Callable[[bytes, int], bytes]] = {
    "br": _brotli,
    "deflate": _deflate,
    "gzip": _gzip,
    "zstd": _zstd,
}
