"""A chain: a charge under `hold`, then a shipment under `retry` with a downstream key."""

from celery import Celery, Task, signals

import semel
import semel.celery
from tests.ledger.programs import shop
from tests.ledger.programs.taps import note
from tests.ledger.timings import RECORD_TIMEOUT

app = Celery("shop")
app.conf.update(
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    task_ignore_result=True,
    worker_enable_remote_control=False,
    worker_max_tasks_per_child=100,
)
client = semel.Client(**shop.TIMEOUTS)
BY_ORDER = {
    "key": lambda order: order,
    "scope": lambda account: account,
    "labels": lambda order: {"order": order},
    "countdown": 1,
}
RETRIES = (
    {"autoretry_for": [shop.ProviderError], "default_retry_delay": 1} if shop.UNATTENDED else {}
)


def _payment(account: str, order: str) -> str:
    return f"{account}/{order}"


class Reporting(Task):
    """Tells the customer how the chain ended."""

    def on_success(self, value, task_id, args, kwargs):
        if self.name == "ship":
            note("answered", _payment(**kwargs), detail=value)

    def on_retry(self, error, task_id, args, kwargs, info):
        if isinstance(error, semel.OutcomeUnknownError):
            note("held", _payment(**kwargs), self.name)

    def on_failure(self, error, task_id, args, kwargs, info):
        if isinstance(error, semel.SemelError):
            note("refused", _payment(**kwargs), self.name, type(error).__name__)


@app.task(name="charge", base=Reporting, **RETRIES)
@semel.celery.idempotent(client, "charge", on_unknown="hold", **BY_ORDER)
def charge(account: str, order: str) -> str:
    with shop.noted():
        return shop.call_provider("charge", _payment(account, order))


@app.task(name="ship", base=Reporting, **RETRIES)
@semel.celery.idempotent(client, "ship", on_unknown="retry", **BY_ORDER)
def ship(charged: str, account: str, order: str) -> str:
    with shop.noted():
        key = semel.current().downstream_key("ship")
        return f"{charged}+{shop.call_provider('ship', _payment(account, order), key)}"


@signals.worker_process_shutdown.connect
def note_stopping(**_):
    """Only Celery knows when it recycles a worker. This runs before Semel's own handler."""
    note("stopping", detail=RECORD_TIMEOUT)


@signals.worker_ready.connect
def say_ready(**_):
    print("ready", flush=True)
