"""The steps that every middleware, interceptor and adapter takes to protect a request.

Find the account, claim the key, replay or reconcile, let the app run, and record its answer.
It is written as coroutines, which blocking code runs with `finish`.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from typing import Any, TypeVar

from semel._api.client import AsyncClient, Client
from semel._attempt.after import After
from semel._attempt.current import running
from semel._attempt.ending import Ending
from semel._attempt.lifecycle import Lifecycle
from semel._attempt.observing import count, new_attempt
from semel._attempt.reconciled import NOTHING_HAPPENED
from semel._middleware.accounts import account_scope, public_scope
from semel._middleware.endings import unknown
from semel._middleware.options import Rules
from semel._middleware.refusals import NoAccount, Refusal, log, refusal_for
from semel._transport.sync_async import BLOCKING, SUSPENDING
from semel._values.fingerprints import Fingerprints
from semel.errors import InProgressError, InvalidArgumentError, MismatchError, SemelError
from semel.model import Result

T = TypeVar("T")
RunAsync = Callable[[Coroutine[Any, Any, Any]], Any]

WORK_ON_LOOP_BYTES = 16 * 1024
"""A larger request is fingerprinted in a thread."""


class BaseGuard:
    """Claims keys and records endings, in the same way for HTTP and gRPC.

    Each middleware or interceptor has one guard.

    The protocol's part, `HttpGuard` or `GrpcGuard`, reads the key and the fingerprints, and
    turns results into answers and answers into endings.
    """

    def __init__(
        self,
        client: object,
        kind: type[Client] | type[AsyncClient],
        rules: Rules,
        run_async: RunAsync | None = None,
    ) -> None:
        """`run_async` lets blocking code call the user's async functions."""
        if not isinstance(client, kind):
            raise TypeError(f"client must be a semel.{kind.__name__}, not {type(client).__name__}")
        self.driver = BLOCKING if kind is Client else SUSPENDING
        self._client = client
        self._rules = rules
        self._run_async = run_async
        if kind is Client and run_async is None:
            for name in ("caller", "public", "reconcile", "adopt"):
                if inspect.iscoroutinefunction(getattr(rules, name)):
                    raise TypeError(f"{name} must not be async with a semel.Client")

    def call(self, callback: Callable[..., Any], *arguments: object) -> Awaitable[Any]:
        """Call one of the user's functions, sync or async."""
        return self.driver.invoke(self._resolve, callback, *arguments)

    def _resolve(self, callback: Callable[..., Any], *arguments: object) -> Any:
        value = callback(*arguments)
        if self._run_async is not None and inspect.isawaitable(value):
            return self._run_async(_awaited(value))
        return value

    async def _compute(self, heavy: bool, function: Callable[..., T], *arguments: object) -> T:
        """Call `function`, in a thread if it is `heavy` and would block the event loop."""
        if heavy and self.driver.suspends:
            return await asyncio.to_thread(function, *arguments)
        return function(*arguments)

    async def scope(self, key: str, route: object, account: Callable[[], Awaitable[object]]) -> str:
        """Return the scope of the request's account, or refuse. `route` is what `public` takes."""
        public = self._rules.public
        if public is not None and await self.call(public, route):
            return public_scope(key)
        try:
            return account_scope(await account())
        except NoAccount:
            if not self._rules.guests:
                raise
        return public_scope(key)

    async def begin(
        self,
        scope: str,
        key: str,
        fingerprints: Fingerprints,
        arguments: Callable[[], tuple[object, ...]],
        ending_of_found: Callable[[Any], Ending],
        own_labels: Mapping[str, str],
    ) -> Result | Lifecycle:
        """Return the result to replay, or an active attempt if the app is to run. Or refuse.

        `labels`, `adopt` and `reconcile` are given `arguments()`, and what the last two find is
        stored as `ending_of_found` says.
        """
        rules, options = self._rules, self._rules.attempt_options
        labels = {
            **options.labels_for(*arguments() if options.label_function else ()),
            **own_labels,
        }
        try:
            attempt = await self._claim(scope, key, fingerprints, labels)
        except SemelError as error:
            raise refusal_for(error, rules.compared, key) from None
        if attempt.pending is not None and not self.shares_transaction():
            raise refusal_for(InProgressError("its writes are not committed"), rules.compared)
        if attempt.replay is not None:
            return attempt.replay
        attempt.activate()
        try:
            found = await attempt.find_earlier(
                rules.adopt and partial(self._ask, rules.adopt, arguments),
                rules.reconcile and partial(self._ask, rules.reconcile, arguments),
            )
            if found is NOTHING_HAPPENED:
                return attempt
            ending = ending_of_found(found)
            if rules.after and attempt.previous_unknown and ending.failure is None:
                await After(self.driver, attempt, partial(rules.after, found)).run()
        except BaseException as error:
            attempt.deactivate()
            await self.record(attempt, attempt.ending_for(error))
            raise
        attempt.deactivate()
        await self.record(attempt, ending)
        return ending.result or Result()

    async def _claim(
        self, scope: str, key: str, fingerprints: Fingerprints, labels: Mapping[str, str]
    ) -> Lifecycle:
        options = self._rules.attempt_options
        attempt = new_attempt(
            self._client, self.driver, options, options.scope(scope), key, fingerprints
        )
        attempt.labels = labels
        try:
            await attempt.claim()
        except InProgressError:
            _check_not_waiting_for_itself(attempt)
            raise
        except MismatchError:
            if not fingerprints.earlier_strict:
                raise
            earlier = Fingerprints(fingerprints.basic, fingerprints.earlier_strict)
            return await self._claim(scope, key, earlier, labels)
        return attempt

    def shares_transaction(self) -> bool:
        """Whether a request can be inside the open transaction of this thread's last one."""
        return False

    def _ask(
        self, callback: Callable[..., Any], arguments: Callable[[], tuple[object, ...]]
    ) -> Any:
        return self._resolve(callback, *arguments())

    async def record(self, attempt: Lifecycle, ending: Ending, *, waits: bool = True) -> None:
        """Record the attempt's ending, or only start to unless it `waits`.

        The app has acted, so its answer goes out even if this fails.
        """
        if attempt.ended:
            return
        seconds = self._rules.timings.recording if waits else 0
        try:
            await attempt.end_within(ending, seconds)
        except InvalidArgumentError as error:
            log.error("a response was sent but not recorded: %s", error)
            await attempt.end_within(unknown("its result could not be stored"), seconds)

    def lets_through(self, error: Exception) -> bool:
        """Whether a request runs in spite of `error`, as under `enforce=False`, which counts it."""
        if self._rules.enforce:
            return False
        if isinstance(error, Refusal):
            count(self._rules.attempt_options, "invalid", error.problem.slug)
        else:
            count(self._rules.attempt_options, "invalid", type(error).__name__)
            log.warning("enforcing would have failed this request", exc_info=error)
        return True


async def _awaited(value: Awaitable[Any]) -> Any:
    return await value


def _check_not_waiting_for_itself(attempt: Lifecycle) -> None:
    outer = running()
    if outer is not None and (outer.scope, outer.key) == (attempt.scope, attempt.key):
        raise RuntimeError(
            "Semel is installed twice on this request's path, and waits for itself. "
            "Remove one, or give each its own operation=."
        )
