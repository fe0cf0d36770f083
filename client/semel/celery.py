"""Runs a Celery task once, however often its message is delivered."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

import celery
from celery.exceptions import Reject, Retry
from celery.local import Proxy

from semel import Client, InvalidArgumentError, SemelError, errors
from semel._transport import wire
from semel.model import Span

__all__ = ["idempotent"]

log = logging.getLogger("semel")

Function = TypeVar("Function", bound=Callable[..., Any])
# Decorators further out, and Celery's own wrappers, copy this attribute to the task's `run`.
_MARK = "_semel_task"
# These say nothing against the task. A wrong token is an outage too, until someone mends it.
_PASSING = (
    errors.InProgressError,
    errors.LeaseLostError,
    errors.UnavailableError,
    errors.AuthError,
    errors.UnknownNamespaceError,
)


def idempotent(
    client: Client, operation: str, *, countdown: Span = 5, **options: Any
) -> Callable[[Function], Function]:
    """Goes under `@app.task`, and takes the options of `Client.idempotent`.

    `key` defaults to the task's id. While another delivery is in progress, or Semel is down, the
    task is sent again after `countdown` seconds.
    """
    if not isinstance(client, Client):
        raise TypeError("client must be a semel.Client, since Celery's tasks are not async")
    if (seconds := wire.seconds("countdown", countdown)) == 0:
        raise InvalidArgumentError("countdown must be above 0")

    def decorate(function: Function) -> Function:
        if isinstance(function, Proxy | celery.Task):
            raise TypeError("put @semel.celery.idempotent below @app.task, not above it")
        mark = object()
        # A duplicate waits in the broker, where it takes up no worker and no time limit.
        defaults: dict[str, Any] = {"key": lambda: _task_id(mark, operation), "wait": 0}
        if "key" not in options:  # A task's id is unique across accounts.
            defaults["scope"] = ""
        protected = client.idempotent(operation, **defaults | options)(function)

        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return protected(*args, **kwargs)
            except SemelError as error:
                if error.unrecorded:  # The work is done, and another delivery could repeat it.
                    log.warning("%s succeeded, but that is not recorded: %s", operation, error)
                    return error.value
                task = _running_task(mark)
                if type(error) in _PASSING and task is not None and not task.request.is_eager:
                    _send_again(task, error, seconds)
                raise

        setattr(run, _MARK, mark)
        return cast(Function, run)

    return decorate


def _running_task(mark: object) -> Any:
    """The task that wraps this very function, if it was sent as a task and not simply called."""
    task: Any = celery.current_task
    if task and getattr(task.run, _MARK, None) is mark and not task.request.called_directly:
        return task
    return None


def _task_id(mark: object, operation: str) -> str:
    if (task := _running_task(mark)) is None:
        raise InvalidArgumentError(
            f"{operation} was called as a plain function, so it has no task id to be its key: "
            "use delay() or apply(), or give key="
        )
    return str(task.request.id)


def _send_again(task: Any, error: SemelError, countdown: float) -> NoReturn:
    """As `Task.retry` does, but this is no failure of the task, so `max_retries` is not spent."""
    again = task.signature_from_request(countdown=countdown)
    try:
        again.apply_async()
    except Exception as unsent:
        raise Reject(unsent, requeue=True) from error
    raise Retry(exc=error, when=cast(Any, countdown), sig=again) from error
