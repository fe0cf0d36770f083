"""Runs a Celery task once, however often its message is delivered."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

import celery
from celery.exceptions import Ignore, Reject, Retry
from celery.local import Proxy

from semel import Client, InvalidArgumentError, SemelError, errors
from semel._api.decorator import check_function
from semel._attempt import labels
from semel._frameworks.celery_keys import default_key, own_headers
from semel._signatures import signature_of
from semel._transport import wire
from semel._transport.sync_async import BLOCKING
from semel._values.results import HANDED_OVER
from semel.model import Span

__all__ = ["idempotent"]

log = logging.getLogger("semel")

Function = TypeVar("Function", bound=Callable[..., Any])
# Decorators further out, and Celery's own wrappers, copy this attribute to the task's `run`.
_MARK = "_semel_task"
# These errors are not the task's fault, so it is sent again. A wrong token counts as an outage.
_PASSING = (
    errors.InProgressError,
    errors.LeaseLostError,
    errors.UnavailableError,
    errors.AuthError,
    errors.UnknownNamespaceError,
    errors.OutcomeUnknownError,
)
_HELD_COUNTDOWN = "semel_held_countdown"
"""The header that says how long the task last waited for a held key."""
# Well inside the time after which RabbitMQ and Redis deliver a waiting message again.
_LONGEST_COUNTDOWN = 600.0


def idempotent(
    client: Client, operation: str, *, countdown: Span = 5, **options: Any
) -> Callable[[Function], Function]:
    """Goes under `@app.task`, and takes the options of `Client.idempotent`.

    The default key is the same for every delivery of the task, and for every attempt of protected
    work that sends it. While another delivery is in progress, Semel is down or the key is held,
    the task is sent again after `countdown` seconds.
    """
    if not isinstance(client, Client):
        raise TypeError("client must be a semel.Client, since Celery's tasks are not async")
    if (seconds := wire.seconds("countdown", countdown)) == 0:
        raise InvalidArgumentError("countdown must be above 0")

    def decorate(function: Function) -> Function:
        if isinstance(function, Proxy | celery.Task):
            raise TypeError("put @semel.celery.idempotent below @app.task, not above it")
        check_function(BLOCKING, function)
        mark = object()
        # A duplicate waits in the broker, where it takes up no worker and no time limit.
        defaults: dict[str, Any] = {"key": lambda: _key(mark, operation), "wait": 0}
        defaults["_own_labels"] = lambda: _labels(mark)
        if "key" not in options:  # The default key is unique across accounts.
            defaults["scope"] = ""

        @client.idempotent(operation, **defaults | options)
        @wraps(function)
        def protected(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except Ignore:  # A clean end, as after `self.replace`: the result is another's to give.
                return HANDED_OVER

        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                value = protected(*args, **kwargs)
            except SemelError as error:
                if not error.unrecorded:
                    task = _running_task(mark)
                    if type(error) in _PASSING and task is not None and not task.request.is_eager:
                        _send_again(task, error, seconds)
                    raise
                # The work is done, and another delivery could repeat it.
                log.warning("%s succeeded, but that is not recorded yet: %s", operation, error)
                value = error.value
            if value is HANDED_OVER:
                raise Ignore
            return value

        # Celery checks the arguments of `delay()` by this, and does not follow `__wrapped__`.
        vars(run).update({"__signature__": signature_of(function), _MARK: mark})
        return cast(Function, run)

    return decorate


def _running_task(mark: object) -> Any:
    """The task that wraps this very function, if it was sent as a task and not simply called."""
    task: Any = celery.current_task
    if task and getattr(task.run, _MARK, None) is mark and not task.request.called_directly:
        return task
    return None


def _labels(mark: object) -> dict[str, str]:
    task = _running_task(mark)
    return {} if task is None else {labels.TASK: labels.fitted(str(task.name))}


def _key(mark: object, operation: str) -> str:
    if (task := _running_task(mark)) is None:
        raise InvalidArgumentError(
            f"{operation} was called as a plain function, so it has no task id to be its key: "
            "use delay() or apply(), or give key="
        )
    return default_key(task.request)


def _send_again(task: Any, error: SemelError, countdown: float) -> NoReturn:
    """Sends the task again, as `Task.retry` does, but without spending `max_retries`.

    The task itself has not failed.
    """
    headers = own_headers(task.request)
    if isinstance(error, errors.OutcomeUnknownError):
        doubled = min(2 * headers.get(_HELD_COUNTDOWN, 0), _LONGEST_COUNTDOWN)
        countdown = headers[_HELD_COUNTDOWN] = max(countdown, doubled)
    again = task.signature_from_request(countdown=countdown).set(headers=headers)
    try:
        again.apply_async()
    except Exception as unsent:
        raise Reject(unsent, requeue=True) from error
    raise Retry(exc=error, when=cast(Any, countdown), sig=again) from error
