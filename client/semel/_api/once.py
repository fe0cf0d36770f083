"""Checks the options of `once` and builds its attempt, for both clients."""

from collections.abc import Callable, Sequence
from typing import Any, Required, Unpack

from semel._api.decorator import check_callback
from semel._api.operations import NO_PAYLOAD
from semel._attempt.lifecycle import Lifecycle
from semel._attempt.observing import new_attempt, unnamed_attempt
from semel._attempt.options import AttemptOptions, WorkOptions
from semel._transport.session import BaseClient
from semel._transport.sync_async import Driver
from semel._values.fingerprints import Fingerprints
from semel._values.keys import Key, key_text, require_scope
from semel._values.payload import identify
from semel.errors import InvalidArgumentError
from semel.fingerprint import FingerprintError, json_fingerprint
from semel.model import OnUnknown, Span


class OnceOptions(WorkOptions, total=False):
    """The keyword arguments of `once`."""

    on_unknown: Required[OnUnknown]
    scope: Required[Key]
    payload: object
    fingerprint: str
    json_payload: str | bytes
    ignore_fields: Sequence[str]
    wait: Span
    adopt: Callable[[], Any]


def prepare(
    client: BaseClient,
    driver: Driver,
    operation: str | None,
    key: Key,
    *,
    on_unknown: OnUnknown,
    scope: Key | None = None,
    payload: object = NO_PAYLOAD,
    fingerprint: str | None = None,
    json_payload: str | bytes | None = None,
    ignore_fields: Sequence[str] = (),
    wait: Span = 0,
    adopt: Callable[[], Any] | None = None,
    **shared: Unpack[WorkOptions],
) -> tuple[Lifecycle, Callable[[], Any] | None]:
    """Returns the attempt that a `once` block will claim, and the `adopt=` to call first."""
    scope = require_scope(scope)
    options = AttemptOptions(operation, on_unknown, wait=wait, **shared)
    if adopt is not None:
        check_callback(driver, "adopt", adopt)
    if (payload is not NO_PAYLOAD) + (fingerprint is not None) + (json_payload is not None) != 1:
        raise InvalidArgumentError("give one of payload, fingerprint and json_payload")
    if fingerprint is not None and ignore_fields:
        raise InvalidArgumentError("ignore_fields needs payload or json_payload")
    if isinstance(ignore_fields, str):
        ignore_fields = [ignore_fields]
    try:
        names = options.scope(scope), key_text("key", key)
        labels = options.labels_for()
        if fingerprint is not None:
            fingerprints = Fingerprints(fingerprint)
        elif json_payload is not None:
            fingerprints = _of_json(json_payload, ignore_fields)
        else:
            fingerprints = identify("payload", payload, ignore_fields)
    except InvalidArgumentError as error:
        return unnamed_attempt(client, driver, options, error), None
    attempt = new_attempt(client, driver, options, *names, fingerprints)
    attempt.labels = labels
    return attempt, adopt


def _of_json(text: str | bytes, ignore_fields: Sequence[str]) -> Fingerprints:
    try:
        return Fingerprints(json_fingerprint(text, ignore_fields))
    except FingerprintError as error:
        raise InvalidArgumentError(str(error)) from None
