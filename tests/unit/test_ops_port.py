import socket
from http.client import HTTPConnection

import pytest

from semel_server.app.ops_port import PLAIN, OpsServer
from semel_server.rpc.transport import bind


@pytest.fixture
def serve():
    servers = []

    def serve(address):
        pages = {"/readyz": lambda: (200, PLAIN, b"ready\n")}
        servers.append(OpsServer(bind("ops_listen", address), pages))
        return int(servers[-1].address.rpartition(":")[2])

    yield serve
    for server in servers:
        server.close()


def ask(host, port, method):
    connection = HTTPConnection(host, port, timeout=30)
    connection.request(method, "/readyz")
    response = connection.getresponse()
    answer = response.status, response.getheader("Content-Length"), response.read()
    connection.close()
    return answer


def test_head_is_answered_as_get_is(serve):
    port = serve("127.0.0.1:0")
    assert ask("127.0.0.1", port, "GET") == (200, "6", b"ready\n")
    assert ask("127.0.0.1", port, "HEAD") == (200, "6", b"")


def test_every_ipv6_address_includes_the_ipv4_ones(serve):
    assert socket.has_dualstack_ipv6()
    assert ask("127.0.0.1", serve("[::]:0"), "GET")[0] == 200
