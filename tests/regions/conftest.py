import pytest

from tests.regions.world import Region
from tests.support.patient import LAUNCHER
from tests.support.server import SemelServer


@pytest.fixture
def make_regions(postgres, make_proxy):
    """Builds `us` and `eu` from each one's TOML, not yet started."""
    servers = []

    def make(us_config, eu_config=None, *, stores=None, redises=(None, None), flags=()):
        stores = stores or [postgres.create_database() for _ in range(2)]
        regions = []
        for name, store, redis in zip(("us", "eu"), stores, redises, strict=True):
            named = ["--region", name, *flags]
            servers.append(SemelServer(store, redis, flags=named, launcher=LAUNCHER))
            regions.append(Region(name, servers[-1], make_proxy(servers[-1].address)))
        addresses = "".join(
            f'[regions.{r.name}]\naddress = "{r.inbound.address}"\n' for r in regions
        )
        for region, config in zip(regions, (us_config, eu_config or us_config), strict=True):
            region.server.config = addresses + config
        return regions

    yield make
    for server in servers:
        server.close()


@pytest.fixture
def start_regions(make_regions):
    def start(*args, **options):
        regions = make_regions(*args, **options)
        for region in regions:
            region.server.start(wait=False)
        for region in regions:
            region.server.wait_until_ready()
        return regions

    return start
