import pytest

from semel._transport.endpoint import Endpoint
from tests.console.helpers import CONFIG, TOKENS, ConsoleProcess, Visitor
from tests.ops.helpers import Api, bearer, new_key
from tests.support.server import SemelServer


@pytest.fixture(scope="module")
def server():
    with SemelServer(config=CONFIG) as started:
        yield started


@pytest.fixture(scope="module")
def console(server):
    # The variable is there to show that the console never uses it.
    env = {"SEMEL_TOKEN": TOKENS["admin"]}
    with ConsoleProcess(server.address, "--log-level", "debug", env=env) as started:
        yield started


@pytest.fixture(scope="module")
def api(server):
    with Endpoint(server.address).open() as channel:
        yield Api(channel, "payments", bearer(TOKENS["admin"]))


@pytest.fixture
def key():
    return new_key()


@pytest.fixture
def visit(console, closing):
    """Makes a visitor, signed in with a role if one is named."""

    def make(role=None):
        visitor = closing(Visitor(console.url))
        if role:
            assert "Overview" in visitor.sign_in(role).text
        return visitor

    return make


@pytest.fixture
def admin(visit):
    return visit("admin")
