"""The decorator's logic, for both clients."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Required, TypedDict

from semel._api.arguments import Arguments, Values, caller_names, return_annotation
from semel._attempt.ending import Ending
from semel._attempt.lifecycle import Lifecycle
from semel._attempt.options import AttemptOptions, unknown_policy
from semel._attempt.reconciled import NOTHING_HAPPENED
from semel._transport.session import BaseClient
from semel._transport.sync_async import Driver
from semel._values import payload as payloads
from semel._values.fingerprints import Fingerprints
from semel._values.keys import Key, key_text
from semel._values.results import Codec
from semel.model import ExceptionTypes, Result, Span
from semel.receipts._database import database_for, is_handle
from semel.receipts._protect import ReceiptRun


class Options(TypedDict, total=False):
    """The keyword arguments of `idempotent`."""

    key: Required[Callable[..., Key]]
    scope: Key | Callable[..., Key]
    on_unknown: Literal["retry", "hold"]
    reconcile: Callable[..., Any]
    receipt: object
    payload: Callable[..., Any]
    ignore: Sequence[str]
    lease: Span
    wait: Span
    retry_on: ExceptionTypes
    final_on: ExceptionTypes


class Protected:
    """A decorated function. Everything that can be checked or worked out early is done here."""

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
        receipt: object = None,
        payload: Callable[..., Any] | None = None,
        ignore: Sequence[str] = (),
        lease: Span | None = None,
        wait: Span = 10,
        retry_on: ExceptionTypes = (),
        final_on: ExceptionTypes = (),
    ) -> None:
        check_function(driver, function)
        if inspect.iscoroutinefunction(reconcile) and not driver.suspends:
            raise TypeError("reconcile= is async, so it needs semel.AsyncClient")
        arguments = Arguments(function)
        if scope is None and (arguments.receiver or inspect.ismethod(function)):
            raise TypeError(
                "a method needs scope=, because self is not fingerprinted: give one such as "
                'scope=lambda self: self.account_id, or scope="" if all instances share keys'
            )
        self._client = client
        self._driver = driver
        self._operation = operation
        self._function = function
        self._bind = arguments.bind
        if on_unknown == "hold" and receipt is not None and reconcile is None:
            raise TypeError(
                'with receipt=, a retry that finds no receipt runs the work, so on_unknown="hold" '
                "cannot be kept: drop one of the two, or add reconcile="
            )
        finds_out = reconcile is not None or receipt is not None
        self._options = AttemptOptions(
            operation,
            unknown_policy(on_unknown, finds_out),
            lease=lease,
            wait=wait,
            retry_on=retry_on,
            final_on=final_on,
        )
        self._key = arguments.selector("key", key)
        self._scope = _scope(arguments, self._options, "" if scope is None else scope)
        self._reconcile = None if reconcile is None else arguments.selector("reconcile", reconcile)
        self._handle = None if receipt is None else _handle(arguments, receipt)

        ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        self._fingerprint: Callable[[Values], str]
        if payload is None:
            handles = [receipt] if isinstance(receipt, str) else []
            self._fingerprint = arguments.fingerprinter(ignore + handles)
        elif ignore:
            raise TypeError("payload= replaces the arguments, so ignore= cannot go with it")
        else:
            select = arguments.selector("payload", payload)
            self._fingerprint = lambda values: payloads.fingerprint_value("payload", select(values))

        self._names = caller_names()
        self._codec: Codec | None = None
        with suppress(NameError):  # A class that is defined further down: try at the first call.
            self._make_codec()

    def _make_codec(self) -> Codec:
        self._codec = Codec(self._operation, return_annotation(self._function, self._names))
        self._names = {}
        return self._codec

    def _late_codec(self) -> Codec:
        try:
            return self._make_codec()
        except NameError as error:
            raise TypeError(
                f"replays of {self._operation} are rebuilt from its return annotation, which "
                f"must be importable at run time: {error}"
            ) from None

    async def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        codec = self._codec or self._late_codec()
        values = self._bind(args, kwargs)
        attempt = Lifecycle(
            self._driver,
            self._client._session(),
            self._options,
            self._scope(values),
            key_text("key", self._key(values)),
            Fingerprints(self._fingerprint(values)),
        )
        database = None
        if self._handle is not None:
            database = database_for(self._handle(values), self._driver)
            database.check()
        await attempt.claim()
        if attempt.replay is not None:
            return codec.decode(attempt.replay)
        if database is not None:
            work = partial(self._work, attempt, codec, values, args, kwargs)
            return await ReceiptRun(attempt, database, codec).run(work)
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
            if self._reconcile is not None:
                reconcile = partial(self._reconcile, values)
                found = await attempt.find_earlier(None, reconcile, may_be_none=codec.returns_none)
                if found is not NOTHING_HAPPENED:
                    return found
            return await self._driver.invoke(self._function, *args, **kwargs)
        finally:
            attempt.deactivate()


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
