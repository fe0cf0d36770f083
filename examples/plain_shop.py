"""A payment service that knows nothing of Semel: every POST charges. Put the gateway in front.

python3 examples/plain_shop.py [HOST:PORT]
"""

import itertools
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

numbers = itertools.count(1)


class Shop(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps({"charge": next(numbers)}).encode() + b"\n"
        self.send_response(201)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    host, port = (sys.argv[1:] or ["127.0.0.1:3000"])[0].split(":")
    ThreadingHTTPServer((host, int(port)), Shop).serve_forever()
