"""A Celery app for tests that send tasks and read their results from Redis."""

from celery import Celery
from celery.result import AsyncResult

# A result unsubscribes from Redis as it is freed. If that happens after its Redis has stopped, it
# blocks whichever test is running for 20 s.
del AsyncResult.__del__


def app_on(redis_url: str) -> Celery:
    return Celery(broker=redis_url, backend=redis_url, set_as_current=False)
