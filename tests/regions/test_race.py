"""Two regions, each with its own Postgres and Redis, race for the same keys."""

import asyncio
from collections import Counter

import grpc

from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from tests.regions.world import refusal
from tests.support.waiting import eventually

KEYS = [f"key-{number}" for number in range(1000)]
HOME_DOWN = (grpc.StatusCode.UNAVAILABLE, "HOME_UNAVAILABLE")


async def race(regions, namespace):
    """For each key, the regions that granted it. Each winner stores its region's name."""
    direct = [("grpc.enable_http_proxy", 0)]
    channels = [grpc.aio.insecure_channel(region.server.address, direct) for region in regions]
    stubs = {r.name: IdempotencyServiceStub(c) for r, c in zip(regions, channels, strict=True)}
    at_once = asyncio.Semaphore(50)

    async def contend(name, key):
        named = {"namespace": namespace, "key": key}
        claim = await stubs[name].Claim(pb.ClaimRequest(**named, fingerprint="f"))
        if claim.outcome != pb.OUTCOME_ACQUIRED:
            assert claim.outcome in (pb.OUTCOME_IN_PROGRESS, pb.OUTCOME_REPLAY)
            return None
        result = pb.Result(body=name.encode())
        await stubs[name].Complete(pb.CompleteRequest(**named, token=claim.token, result=result))
        return name

    async def one_key(number, key):
        async with at_once:
            if number < 2:  # each region wins once, however uneven the race is on this machine
                order = ("us", "eu") if number else ("eu", "us")
                return [*filter(None, [await contend(name, key) for name in order])]
            if number % 2:  # the forwarded Claim needs a start, or the home would always win
                early = asyncio.create_task(contend("us", key))
                await asyncio.sleep(number % 100 / 1000)
                return [*filter(None, [await contend("eu", key), await early])]
            return [*filter(None, await asyncio.gather(contend("us", key), contend("eu", key)))]

    winners = await asyncio.gather(*(one_key(*numbered) for numbered in enumerate(KEYS)))
    for channel in channels:
        await channel.close()
    return winners


def replays(region, namespace):
    claims = [{"claim": {"namespace": namespace, "key": key, "fingerprint": "f"}} for key in KEYS]
    replies = region.call("Batch", pb.BatchRequest(operations=claims)).replies
    return [reply.claim.result.body.decode() or reply.error.reason for reply in replies]


async def test_each_option_grants_as_often_as_it_says(start_regions, make_postgres, make_redis):
    databases = [make_postgres() for _ in range(2)]
    us, eu = regions = start_regions(
        f"""
        [namespaces.sticky]
        home = "eu"
        [namespaces.global]
        store = "{databases[0].create_database()}"
        [namespaces.regional]
        regional = true
        """,
        stores=[database.create_database() for database in databases],
        redises=[make_redis().url for _ in range(2)],
    )

    for namespace in ("sticky", "global"):
        eventually(lambda n=namespace: not any(refusal(r.claim, n, "open?") for r in regions))
        winners = await race(regions, namespace)
        assert Counter(map(len, winners)) == {1: len(KEYS)}
        first = [name for (name,) in winners]
        assert set(first) == {"us", "eu"}
        assert replays(us, namespace) == replays(eu, namespace) == first

    assert all(sorted(names) == ["eu", "us"] for names in await race(regions, "regional"))
    assert set(replays(us, "regional")) == {"us"}
    assert set(replays(eu, "regional")) == {"eu"}

    first = replays(eu, "sticky")
    eventually(lambda: replays(us, "sticky") == first)
    eu.inbound.cut()
    us.inbound.cut()
    assert refusal(us.claim, "sticky", "new") == HOME_DOWN
    eventually(lambda: replays(us, "sticky") == first, what="replays from the region's own Redis")
    assert eu.claim("sticky", "new").outcome == pb.OUTCOME_ACQUIRED

    eu.server.kill()
    assert us.claim("global", "new").outcome == pb.OUTCOME_ACQUIRED
    assert us.claim("regional", "new").outcome == pb.OUTCOME_ACQUIRED
