"""The decorator's logic, for both clients."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Required, Unpack

from semel import limits
from semel._api.arguments import Arguments, Values, caller_names, return_annotation
from semel._api.tracking import note_call
from semel._attempt.after import check_after
from semel._attempt.declared import Declared, declare, name_of
from semel._attempt.ending import Ending
from semel._attempt.lifecycle import Lifecycle
from semel._attempt.observing import new_attempt, unnamed_attempt
from semel._attempt.options import (
    AttemptOptions,
    WorkOptions,
    check_receipt_options,
    unknown_policy,
)
from semel._attempt.reconciled import NOTHING_HAPPENED
from semel._signatures import signature_of
from semel._transport import wire
from semel._transport.session import BaseClient
from semel._transport.sync_async import Driver
from semel._values.keys import Key, key_text, require_scope
from semel._values.results import Codec, Serialiser, check_serialiser
from semel.model import Result, Span
from semel.receipts._database import check_supported, database_for, is_handle
from semel.receipts._protect import ReceiptRun

_SHORTEST_DEFAULT_WAIT = 10
_TAKEOVER_SECONDS = 5
# No database handle is, or is an attribute of, one of these.
_PLAIN = frozenset({str, int, float, bool, bytes, type(None), dict, list, tuple})


class DecoratorOptions(WorkOptions, total=False):
    """The keyword arguments of `idempotent`."""

    key: Required[Callable[..., Key]]
    scope: Required[Key | Callable[..., Key]]
    on_unknown: Literal["retry", "hold"]
    reconcile: Callable[..., Any]
    adopt: Callable[..., Any]
    receipt: object
    after: Callable[[Any], Any]
    payload: Callable[..., Any]
    ignore: Sequence[str]
    wait: Span
    results: Serialiser


class Protected:
    """A decorated function, which both clients' wrappers call.

    Everything that can be checked or worked out before the first call is done when it is made.
    """

    def __init__(
        self,
        client: BaseClient,
        driver: Driver,
        operation: str,
        function: Callable[..., Any],
        *,
        key: Callable[..., Key],
        scope: Key | Callable[..., Key] | None = None,
        on_unknown: Literal["retry", "hold"] | None = None,
        reconcile: Callable[..., Any] | None = None,
        adopt: Callable[..., Any] | None = None,
        receipt: object = None,
        after: Callable[[Any], Any] | None = None,
        payload: Callable[..., Any] | None = None,
        ignore: Sequence[str] = (),
        wait: Span | None = None,
        results: Serialiser | None = None,
        _own_labels: Callable[[], Mapping[str, str]] | None = None,
        **shared: Unpack[WorkOptions],
    ) -> None:
        """`_own_labels` gives the labels that an adapter adds to the user's."""
        check_function(driver, function)
        arguments = Arguments(function)
        scope = require_scope(scope)
        if receipt is not None:
            check_receipt_options(on_unknown, reconcile is not None, shared.get("enforce"))
        check_after(after, receipt)
        if after is not None:
            check_callback(driver, "after", after)
        self._own_labels = _own_labels
        self._client = client
        self._driver = driver
        self._operation = operation
        self._function = function
        self._bind = arguments.bind
        self._options = AttemptOptions(
            operation,
            unknown_policy(on_unknown, reconcile is not None or receipt is not None),
            wait=_default_wait(shared.get("lease")) if wait is None else wait,
            has_receipt=receipt is not None and reconcile is None,
            sealed=results is not None,
            after=after,
            **shared,
        )
        self._options.belong_to(name := name_of(function))
        if self._options.label_function is not None:
            select = arguments.selector("labels", self._options.label_function)
            self._options.label_function = select
        self._key = arguments.selector("key", key)
        self._scope = _scope(arguments, self._options, scope)
        self._reconcile = _finder(driver, arguments, "reconcile", reconcile)
        self._adopt = _finder(driver, arguments, "adopt", adopt)
        self._handle = None if receipt is None else _handle(arguments, receipt)
        if isinstance(receipt, str):
            check_supported(signature_of(function).parameters[receipt].annotation)
        else:
            check_supported(type(receipt))

        ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        if arguments.is_method and not (
            "self" in ignore or arguments.reads_self(key) or arguments.reads_self(scope)
        ):
            raise TypeError(
                f"neither key= nor scope= of {name} reads self, so one instance would get "
                "another's result: give scope=lambda self: self.account_id, or "
                'ignore="self" if all instances share their keys'
            )
        if payload is not None and any(each != "self" for each in ignore):
            raise TypeError("payload= replaces the arguments, so ignore= cannot go with it")
        handles = [receipt] if isinstance(receipt, str) else []
        self._identify = arguments.identifier(ignore + handles, payload)

        check_serialiser(results)
        self._serialiser = results
        self._names = caller_names()
        self._codec: Codec | None = None
        with suppress(NameError):  # A class that is defined further down: try at the first call.
            self._make_codec(return_annotation(function, self._names))
        self._declared = declare(
            Declared(client, operation, name, lambda: self._codec or self._late_codec(), after)
        )

    def _make_codec(self, annotation: Any) -> Codec:
        self._codec = Codec(self._operation, annotation, self._serialiser)
        self._names = {}
        return self._codec

    def _late_codec(self) -> Codec:
        try:
            return self._make_codec(return_annotation(self._function, self._names))
        except NameError as error:
            if self._serialiser is None and self._options.enforce:
                raise TypeError(
                    f"replays of {self._operation} are rebuilt from its return annotation, which "
                    f"must be importable at run time: {error}"
                ) from None
            return self._make_codec(typing.Never)

    def _attempt(self, values: Values) -> Lifecycle:
        try:
            scope, key = self._scope(values), key_text("key", self._key(values))
            fingerprints = self._identify(values)
            labels = self._options.labels_for(values) if self._options.label_function else None
        except Exception as error:
            return unnamed_attempt(self._client, self._driver, self._options, error)
        attempt = new_attempt(self._client, self._driver, self._options, scope, key, fingerprints)
        if self._own_labels is not None:
            labels = {**(labels or self._options.labels), **self._own_labels()}
        if labels:
            attempt.labels = labels
        return attempt

    async def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        codec = self._codec or self._late_codec()
        values = self._bind(args, kwargs)
        note_call(replayed=False)
        attempt = self._attempt(values)
        given = (*args, *kwargs.values()) if kwargs else args
        if not _PLAIN.issuperset(map(type, given)):
            attempt.arguments = given
        database = None
        if self._handle is not None:
            database = database_for(self._handle(values), self._driver)
            database.check()
        await attempt.claim()
        if attempt.replay is not None:
            note_call(replayed=True)
            return codec.decode(attempt.replay)
        if database is not None:
            work = partial(self._work, attempt, codec, values, args, kwargs)
            run = ReceiptRun(attempt, database, codec)
            try:
                return await run.run(work)
            finally:
                if run.replayed:
                    note_call(replayed=True)
        try:
            value = await self._work(attempt, codec, values, args, kwargs)
        except BaseException as error:
            await attempt.raised(error)
            raise
        try:
            result = codec.encode(value)
        except BaseException:  # An interrupt. The lease must not be renewed for ever.
            attempt.end_later(Ending(None, Result(omitted=True)))
            raise
        await attempt.succeed(result, value)
        return value

    async def _work(
        self,
        attempt: Lifecycle,
        codec: Codec,
        values: Values,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        attempt.activate()
        try:
            found = NOTHING_HAPPENED
            if self._adopt or self._reconcile:
                found = await attempt.find_earlier(
                    self._adopt and partial(self._adopt, values),
                    self._reconcile and partial(self._reconcile, values),
                    returns_none=codec.returns_none,
                )
            if found is NOTHING_HAPPENED:
                return await attempt.perform(self._function, *args, **kwargs)
        finally:
            attempt.deactivate()
        note_call(replayed=True)
        return found


def _default_wait(lease: Span | None) -> float:
    """Outlasts one lease, so that a duplicate takes over from an owner that has died."""
    if lease is None:  # Only the server knows the namespace's.
        return limits.WAIT_SECONDS
    wanted = max(wire.seconds("lease", lease) + _TAKEOVER_SECONDS, _SHORTEST_DEFAULT_WAIT)
    return min(wanted, limits.WAIT_SECONDS)


def _finder(
    driver: Driver, arguments: Arguments, option: str, callback: Callable[..., Any] | None
) -> Callable[[Values], Any] | None:
    if callback is None:
        return None
    check_callback(driver, option, callback)
    return arguments.selector(option, callback)


def check_callback(driver: Driver, option: str, callback: object) -> None:
    if not callable(callback):
        raise TypeError(f"{option}= must be a function")
    if inspect.iscoroutinefunction(callback) and not driver.suspends:
        raise TypeError(f"{option}= is async, so it needs semel.AsyncClient")


def check_function(driver: Driver, function: Callable[..., Any]) -> None:
    if isinstance(function, classmethod | staticmethod):
        raise TypeError("put @classmethod or @staticmethod above @idempotent, not below it")
    refuse_generator(function)
    if inspect.iscoroutinefunction(function):
        if not driver.suspends:
            raise TypeError(f"{function!r} is async, so it needs semel.AsyncClient")
    elif driver.suspends and not inspect.iscoroutinefunction(inspect.unwrap(function)):
        raise TypeError(f"{function!r} is not async, so it needs semel.Client")


def refuse_generator(function: Callable[..., Any]) -> None:
    for layer in (function, inspect.unwrap(function)):
        if inspect.isgeneratorfunction(layer) or inspect.isasyncgenfunction(layer):
            raise TypeError("a generator does its work after it returns, so it cannot be protected")


def _scope(
    arguments: Arguments, options: AttemptOptions, scope: Key | Callable[..., Key]
) -> Callable[[Values], str]:
    if not callable(scope):
        fixed = options.fixed_scope(scope)
        return lambda values: fixed
    select = arguments.selector("scope", scope)
    return lambda values: options.scope(select(values))


def _handle(arguments: Arguments, receipt: object) -> Callable[[Values], object]:
    if isinstance(receipt, str):
        if receipt not in arguments.parameters:
            raise TypeError(f"receipt= names {receipt!r}, which is not a parameter")
        return lambda values: values[receipt]
    if is_handle(receipt):
        return lambda values: receipt
    if not callable(receipt):
        raise TypeError(
            "receipt= must be the name of the parameter that holds the connection or session, "
            "a function that returns it, django.db.connection or a scoped_session"
        )
    return arguments.selector("receipt", receipt)
