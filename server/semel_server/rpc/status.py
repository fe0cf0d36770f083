"""How refusals look on the wire."""

from typing import NoReturn

import grpc
from google.rpc import error_details_pb2, status_pb2

from semel_server.core.errors import Refusal
from semel_server.service.statuses import CODES

Context = grpc.aio.ServicerContext[bytes, bytes]


async def abort(context: Context, refusal: Refusal) -> NoReturn:
    code = CODES[refusal.reason]
    text = f"{refusal.reason}: {refusal.message}"
    status = status_pb2.Status(code=code.value[0], message=text)
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=refusal.reason.value, domain="semel")
    )
    await context.abort(code, text, (("grpc-status-details-bin", status.SerializeToString()),))
