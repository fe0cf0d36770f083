"""A 202 endpoint whose retries get one job id, and a worker that runs each job id once.

uvicorn examples.accepted_job:app
curl -i localhost:8000/payouts -H 'Authorization: Bearer demo' -H 'Idempotency-Key: k1' \
    --json '{"amount": 1050}'
"""

import queue
import threading
import traceback
from dataclasses import dataclass
from typing import Annotated

from fastapi import Body, FastAPI

import semel
from semel.asgi import IdempotencyMiddleware

ACCOUNTS = {b"Bearer demo": "acct_1"}  # Stands for your authentication.


@dataclass
class Job:
    id: str
    amount: int


jobs: queue.Queue[Job] = queue.Queue()  # Stands for a broker that delivers at least once.

app = FastAPI()
app.add_middleware(
    IdempotencyMiddleware,
    client=semel.AsyncClient(),
    operation="payouts",
    caller=lambda scope: ACCOUNTS.get(dict(scope["headers"]).get(b"authorization", b"")),
    on_unknown="retry",  # Safe: a second run queues the same job id, which the worker skips.
    required=True,
)


@app.post("/payouts", status_code=202)
async def accept_payout(amount: Annotated[int, Body(embed=True)]) -> Job:
    job = Job(semel.current().downstream_key("job"), amount)  # The same on every attempt.
    jobs.put(job)
    return job


@semel.Client().idempotent("payout", key=lambda job: job.id, scope="", on_unknown="hold")
def pay_out(job: Job) -> None:
    print(f"paid {job.amount} for job {job.id}", flush=True)


def work() -> None:
    while True:
        try:
            pay_out(jobs.get())
        except semel.SemelError:
            traceback.print_exc()  # With a broker, leave the message unacknowledged.
        jobs.task_done()


threading.Thread(target=work, daemon=True).start()
