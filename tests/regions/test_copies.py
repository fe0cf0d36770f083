"""A copy of a global namespace's database has its identity, and is not that database."""

from urllib.parse import urlsplit

import grpc
from grpc import StatusCode

from semel_server.app.background import BackgroundServer
from semel_server.config import Config
from tests.regions.world import refusal
from tests.support.waiting import eventually

CONFLICT = (StatusCode.FAILED_PRECONDITION, "PLACEMENT_CONFLICT")


def test_regions_on_two_copies_grant_nothing_until_they_share_one(
    start_regions, postgres, database
):
    with BackgroundServer(Config(listen="127.0.0.1:0", ops_listen="127.0.0.1:0", store=database)):
        pass
    original = urlsplit(database).path[1:]
    postgres.sql(f"CREATE DATABASE {original}_copy TEMPLATE {original}")
    copy = postgres.url(f"{original}_copy")
    us, eu = start_regions(*(f'[namespaces.pay]\nstore = "{url}"\n' for url in (database, copy)))
    for region in (us, eu):
        assert refusal(region.claim, "pay", "k")
        eventually(lambda region=region: refusal(region.claim, "pay", "k") == CONFLICT)

    # The copy takes the original's name, so the server in `us` reaches it without a restart.
    eu.server.stop()
    postgres.sql(f"DROP DATABASE {original} WITH (FORCE)")
    postgres.sql(f"ALTER DATABASE {original}_copy RENAME TO {original}")
    eu.server.config = us.server.config
    eu.server.start()
    eventually(lambda: us.claim("pay", "k").attempt == 1, ignoring=grpc.RpcError)
    eventually(lambda: eu.claim("pay", "k").HasField("retry_after"), ignoring=grpc.RpcError)
