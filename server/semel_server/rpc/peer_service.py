"""`semel.v1.PeerService`."""

from collections.abc import Mapping
from functools import partial
from itertools import compress

from semel.v1 import idempotency_pb2, peer_pb2
from semel_server.config import Config
from semel_server.core.commands import Actor, Answer, Verdict
from semel_server.core.limits import BATCH_BYTES, BATCH_OPERATIONS
from semel_server.engine.batcher import Batcher
from semel_server.engine.store_link import StoreLink
from semel_server.rpc.methods import Methods
from semel_server.service.access import Role
from semel_server.service.call import Call, Method
from semel_server.service.dispatch import Dispatcher
from semel_server.service.encode import fill_record, fill_time
from semel_server.service.jobs import fill_replies, jobs_for, trim_replies
from semel_server.service.regions.moves import may_be_decided_here
from semel_server.service.routes import Route

# The verdicts whose caller has stored the result or may read it. A mismatch is not among them.
_SHARES_RESULT = (Verdict.HIT, Verdict.COMPLETED, Verdict.FAILED, Verdict.LOOKUP)
# Room for the fields of a record beside its result.
_RECORD_OVERHEAD = 6000


def add_peer_service(
    methods: Methods,
    dispatcher: Dispatcher,
    routes: Mapping[str, Route],
    main: StoreLink,
    config: Config,
) -> None:
    # Describe needs no token, so however many come, they share one read of the store.
    decided_here = Batcher(partial(may_be_decided_here, main), BATCH_OPERATIONS)

    async def forward(request: peer_pb2.ForwardRequest, call: Call) -> bytes:
        batch_size = idempotency_pb2.BatchRequest(operations=request.operations).ByteSize()
        jobs = jobs_for(request.operations, batch_size)
        origin = request.region if request.region in config.peers else "another region"
        call.actor = Actor(call.actor.who, f"{call.actor.where} via {origin}")
        await dispatcher.run(jobs, call, may_wait=len(jobs) == 1, relayed=True)
        response = peer_pb2.ForwardResponse()
        fill_replies(response.replies, jobs)
        if response.ByteSize() > BATCH_BYTES:
            trim_replies(response.replies)
        room = BATCH_BYTES - response.ByteSize()
        expected = {it.position: (it.fingerprint, it.strict_fingerprint) for it in request.expected}
        for position, job in enumerate(jobs):
            answer = job.outcome
            if not (isinstance(answer, Answer) and answer.verdict in _SHARES_RESULT):
                continue
            record = answer.record
            if (
                record
                and record.result
                and expected.get(position) == (record.fingerprint, record.strict_fingerprint)
                and record.result.size + _RECORD_OVERHEAD < room
            ):
                finished = response.finished.add(position=position, confirmed=True)
                fill_record(finished.record, record, routes[job.namespace].policy, answer.now)
                fill_time(finished.read_at, answer.copied_at or answer.now)
                room -= finished.ByteSize() + 4
        return response.SerializeToString()

    async def describe(request: peer_pb2.DescribeRequest, _: Call) -> bytes:
        response = peer_pb2.DescribeResponse(region=config.region)
        if config.region:
            response.regions.extend([config.region, *config.peers])
        asked = set(request.namespaces if config.region else ())
        if lacking := list(asked - routes.keys()):
            for name in compress(lacking, await decided_here.submit(lacking)):
                response.placements.add(namespace=name)
        for name in asked & routes.keys():
            placement = response.placements.add(
                namespace=name, decider=routes[name].placement_for_peers
            )
            fill_time(placement.redacted_until, routes[name].redacted_until)
        return response.SerializeToString()

    methods.add(
        peer_pb2.DESCRIPTOR.services_by_name["PeerService"],
        {"Forward": Method(Role.READ, forward), "Describe": Method(Role.PUBLIC, describe)},
    )
