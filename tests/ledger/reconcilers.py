"""The reconcilers that are processes of their own, and the endpoint that two kinds of them ask."""

import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack

from aiohttp import web

from tests.ledger.processes import SEMEL_COMMAND, Worker
from tests.ledger.timings import RECONCILE_AFTER
from tests.ledger.world import World
from tests.support.ports import HOST

_SECRET = "a-secret-for-the-ledger-run-alone"
_IN_PYTHON = ("orders", "celery", "nats")


class Command(Worker):
    def ready(self) -> bool:
        return True


async def serve_findings(world: World, cleanup: AsyncExitStack) -> None:
    """Answers `semel reconcile` and the gateways from the provider's books."""

    async def find(request: web.Request) -> web.Response:
        if request.headers.get("Authorization") != f"Bearer {_SECRET}":
            raise web.HTTPUnauthorized
        doubt = await request.json()
        payment = f"{doubt['account']}/{doubt['labels']['order']}"
        if (effect := world.provider.find(doubt["operation"], payment)) is None:
            return web.json_response({"outcome": "nothing_happened"})
        response = {"status": 201, "headers": {"Content-Type": "text/plain"}, "body": effect}
        return web.json_response({"outcome": "happened", **response})

    app = web.Application()
    app.router.add_post("/find", find)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    cleanup.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, HOST, 0).start()
    world.reconcile_url = f"http://{HOST}:{runner.addresses[0][1]}/find"
    world.env["SEMEL_RECONCILE_SECRET"] = _SECRET


def start_reconcilers(world: World, apps: Sequence[str]) -> None:
    """The gateways run their own."""
    if names := [name for name in apps if name in _IN_PYTHON]:
        command = [sys.executable, "-m", "tests.ledger.programs.reconciler", *names]
        world.reconcilers.append(Worker("reconciler", command, world.env))
    if "django" in apps:
        command = [*SEMEL_COMMAND, "reconcile", "--operation", "django"]
        command += ["--url", world.reconcile_url, "--older-than", f"{RECONCILE_AFTER}s"]
        world.reconcilers.append(Command("semel-reconcile", command, world.env))
    for reconciler in world.reconcilers:
        world.own(reconciler).start(wait=False)
