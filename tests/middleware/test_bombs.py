"""Decompression bombs, in a process that has too little memory to inflate one."""

import sys
import zlib

import brotli

from semel._middleware.http.codings import zstd
from tests.support.daemon import run

MIB = 1 << 20
INFLATED_MIB = 512

SCRIPT = """
import pathlib, resource, sys
import psutil, semel, semel.wsgi
from werkzeug import Response, test

def post(app, key, coding, body):
    options = dict(operation="bombs", caller=lambda _: "ann", on_unknown="hold")
    guarded = semel.wsgi.IdempotencyMiddleware(app, client=client, **options)
    headers = {"Idempotency-Key": f'"{key}"', "Content-Encoding": coding}
    return test.Client(guarded).post(headers=headers, data=body, buffered=True)

client = semel.Client(sys.argv[1])
bombs = {path.name: path.read_bytes() for path in sorted(pathlib.Path(sys.argv[2]).iterdir())}
for coding, bomb in bombs.items():
    post(Response(bomb, 201, {"Content-Encoding": coding}), coding, "identity", b"")
    client.lookup(coding, operation="bombs", scope="ann", wait=30)

cap = psutil.Process().memory_info().data + (128 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for coding, bomb in bombs.items():
    sent, again = post(None, "new", coding, bomb), post(None, coding, "identity", b"")
    print(coding, sent.status_code, again.status_code, again.headers["Idempotent-Body-Omitted"])
try:
    bytearray(256 << 20)
except MemoryError:
    print("the cap holds")
"""


def inflating(compress, end):
    return b"".join(compress(bytes(MIB)) for _ in range(INFLATED_MIB)) + end()


def test_a_bomb_in_a_request_or_a_stored_response_is_refused(grpc_addr, tmp_path):
    deflater, br = zlib.compressobj(strategy=zlib.Z_RLE), brotli.Compressor(quality=2)
    member = zlib.compress(bytes(MIB), wbits=31)
    bombs = {
        "br": inflating(br.process, br.finish),
        "deflate": inflating(deflater.compress, deflater.flush),
        "gzip": member * INFLATED_MIB,
        "gzip,gzip": zlib.compress(member * INFLATED_MIB, wbits=31),
        "zstd": zstd.compress(bytes(MIB)) * INFLATED_MIB,
    }
    for coding, bomb in bombs.items():
        assert len(bomb) < MIB  # So it is not refused for its size as sent.
        (tmp_path / coding).write_bytes(bomb)
    printed = run(sys.executable, "-c", SCRIPT, grpc_addr, tmp_path).splitlines()
    assert printed == [*(f"{coding} 413 201 true" for coding in bombs), "the cap holds"]
