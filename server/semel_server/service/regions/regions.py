"""Ties together the agreement with the other regions, if there are any, and forwarding to them."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial

from semel_server.core.errors import Reason, Refusal
from semel_server.engine import Engine
from semel_server.engine.background_loops import BackgroundLoops
from semel_server.service.call import Call
from semel_server.service.jobs import Job
from semel_server.service.regions.agreement import INTERVAL_UNTIL_AGREED, Agreement
from semel_server.service.regions.forwarder import Forwarder
from semel_server.service.regions.peer import Peer
from semel_server.service.routes import Route, Shard

# Seconds for which a call waits for a first agreement, as when regions start together.
_AGREEMENT_WAIT = 2.0


class Regions:
    """Tells the dispatcher whether a route is open, and forwards what other regions decide."""

    def __init__(
        self, name: str, peers: Sequence[Peer], main: Engine, routes: Mapping[str, Route]
    ) -> None:
        self.name = name
        self._peers = peers
        self._forwarders = {
            peer.name: Forwarder(self.name, peer, main.copies_for(peer.name))
            for peer in self._peers
        }
        agreement = Agreement(main, routes, name, [peer.name for peer in peers])
        watches = [partial(agreement.watch_peer, peer) for peer in self._peers]
        self._loops = BackgroundLoops(*watches)
        # To be called whenever the routes or a store's notes have changed.
        self.review = agreement.review

    async def close(self) -> None:
        await self._loops.stop()
        for peer in self._peers:
            await peer.close()

    async def await_agreement(self, shard: Shard) -> Refusal | None:
        """Wait briefly for a closed shard to open. Returns the refusal if it is still closed."""
        monotonic = shard.engine.link.machine.monotonic
        deadline = monotonic() + _AGREEMENT_WAIT
        while shard.blocked and shard.blocked.reason is Reason.HOME_UNAVAILABLE:
            if monotonic() > deadline:
                break
            await asyncio.sleep(INTERVAL_UNTIL_AGREED)
        return shard.blocked

    async def forward(self, route: Route, jobs: list[Job], call: Call) -> None:
        await self._forwarders[route.remote or ""].run(jobs, call)
