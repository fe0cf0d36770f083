"""`semel.v1.IdempotencyService`."""

from google.protobuf.message import Message

from semel.v1 import idempotency_pb2 as pb
from semel_server.core.errors import Refusal
from semel_server.core.limits import BATCH_BYTES
from semel_server.rpc.methods import Methods
from semel_server.rpc.streams import Streams
from semel_server.service.access import Role
from semel_server.service.call import Call, Method
from semel_server.service.decode import OPERATIONS
from semel_server.service.dispatch import Dispatcher
from semel_server.service.jobs import fill_replies, job_for, jobs_for, trim_replies


def add_idempotency_service(methods: Methods, dispatcher: Dispatcher) -> Streams:
    def single(kind: str, response_type: type[Message]) -> Method:
        async def handle(request: Message, call: Call) -> bytes | Refusal:
            job = job_for(kind, request)
            await dispatcher.run([job], call, may_wait=True)
            response = response_type()
            return job.fill(response) or response.SerializeToString()

        return Method(OPERATIONS[kind][0], handle)

    async def batch(request: pb.BatchRequest, call: Call) -> bytes:
        dispatcher.admission.screen(request.operations, call.size)
        jobs = jobs_for(request.operations, call.size)
        await dispatcher.run(jobs, call, may_wait=False)
        response = pb.BatchResponse()
        fill_replies(response.replies, jobs)
        if len(data := response.SerializeToString()) <= BATCH_BYTES:
            return data
        trim_replies(response.replies)
        return response.SerializeToString()

    streams = Streams(methods, dispatcher)
    methods.add(
        pb.DESCRIPTOR.services_by_name["IdempotencyService"],
        {
            "Claim": single("claim", pb.ClaimResponse),
            "Complete": single("complete", pb.CompleteResponse),
            "Fail": single("fail", pb.FailResponse),
            "Lookup": single("lookup", pb.LookupResponse),
            "Renew": single("renew", pb.RenewResponse),
            # Each operation inside is checked for its own role.
            "Batch": Method(Role.READ, batch),
        },
        {"Stream": streams.serve},
    )
    return streams
