"""One blocking face for both clients, so that each test runs against each."""

import asyncio
import functools
import inspect
import threading
from contextlib import contextmanager

import semel
from tests.support.waiting import eventually


class Blocking:
    def __init__(self, *args, **options):
        self.client = semel.Client(*args, **options)

    def __getattr__(self, name):
        return getattr(self.client, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def resolve(self, value):
        return value

    def save_checkpoint(self, value):
        semel.current().save_checkpoint(value)


class Suspending(Blocking):
    """Runs an AsyncClient on a loop of its own. Plain functions become async ones."""

    def __init__(self, *args, **options):
        self.client = semel.AsyncClient(*args, **options)
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def resolve(self, awaitable):
        async def wait():
            return await awaitable

        return asyncio.run_coroutine_threadsafe(wait(), self.loop).result()

    def __getattr__(self, name):
        member = getattr(self.client, name)
        if not inspect.iscoroutinefunction(member):
            return member
        return lambda *args, **options: self.resolve(member(*args, **options))

    def idempotent(self, operation, **options):
        if "reconcile" in options:
            options["reconcile"] = _made_async(options["reconcile"])

        def decorate(function):
            protected = self.client.idempotent(operation, **options)(_made_async(function))
            return lambda *args, **kwargs: self.resolve(protected(*args, **kwargs))

        return decorate

    def consume(self, operation, messages, handler, **options):
        return self.resolve(
            self.client.consume(operation, messages, _made_async(handler), **options)
        )

    @contextmanager
    def once(self, *args, **options):
        attempt = self.resolve(self.client.once(*args, **options).__aenter__())
        try:
            yield attempt
        except BaseException as error:
            self.resolve(attempt.__aexit__(type(error), error, error.__traceback__))
            raise
        self.resolve(attempt.__aexit__(None, None, None))

    def save_checkpoint(self, value):
        self.resolve(semel.current().asave_checkpoint(value))

    def close(self):
        self.resolve(self.client.close())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


def outlast(client, key, operation, *, seconds, scope=""):
    """Blocks until renewals have moved the end of a key's lease by so many seconds."""

    def lease_ends():
        return client.lookup(key, operation=operation, scope=scope).lease_expires_at

    first = eventually(lease_ends)
    eventually(lambda: (lease_ends() - first).total_seconds() >= seconds)


def _made_async(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return await asyncio.to_thread(function, *args, **kwargs)

    return wrapper
