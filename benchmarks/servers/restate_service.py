# mypy: disable-error-code="import-not-found, untyped-decorator"
"""The service that Restate calls. A `ctx.run` around the work would cost another log entry."""

import sys
from typing import Any

import restate
import uvloop

from benchmarks.drivers import RESULT_BYTES
from semel_server.loadgen import random_result

payments = restate.Service("Payments")
count = 0


@payments.handler()
async def charge(context: restate.Context, order: dict[str, Any]) -> str:
    global count
    count += 1
    return random_result(RESULT_BYTES)


@payments.handler()
async def runs(context: restate.Context) -> int:
    return count


if __name__ == "__main__":
    uvloop.run(restate.serve(restate.app([payments]), host="127.0.0.1", port=int(sys.argv[1])))
