"""Each way to serve a handler, built twice: with Semel, and without it.

Where Semel has a receipt, the plain twin has the one transaction that a receipt documents.
"""

import asyncio
import types
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import fastapi
import flask
import httpx
import psycopg
import sqlalchemy
from django import http
from django.core.handlers.wsgi import WSGIHandler
from django.db import connection, transaction
from django.test import override_settings
from django.urls import path
from rest_framework.decorators import api_view
from rest_framework.response import Response
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import semel
import semel.asgi
import semel.django
import semel.drf
import semel.fastapi
import semel.wsgi
from semel._middleware.options import MiddlewareTimings
from tests.differential.handlers import OnDjango, OnPsycopg, OnSQLAlchemy

ACCOUNT, OPERATION = "ann", "enter"
HOLD = {"on_unknown": "hold"}
_HTTP = {"timings": MiddlewareTimings(recording=30, last_word=30)}
_MIDDLEWARE = {"operation": OPERATION, "caller": lambda _: ACCOUNT, **HOLD, **_HTTP}
_STORED = (200, 201, 402)


@dataclass
class Stack:
    library: type
    serve: Callable
    """Given True for Semel's twin, it returns a function from a key to (status, body)."""
    commits_last: bool = True
    """Something outside the handler commits what it leaves."""
    receipt: str | None = None
    """Whether a "route" or a "function" has one."""
    autocommit: bool = False


class Site:
    """What the stacks share. `run` is the handler for the next request."""

    run = None

    def __init__(self, address, url):
        self.client, self.async_client = semel.Client(address), semel.AsyncClient(address)
        self.loop = asyncio.new_event_loop()
        alchemy_url = url.replace("postgresql:", "postgresql+psycopg:")
        self.engine = sqlalchemy.create_engine(alchemy_url)
        self.async_engine = create_async_engine(alchemy_url)
        self.psycopg = psycopg.connect(url)

    def stacks(self):
        found = {}
        for last, session in ((False, "a session that closes"), (True, "a session that commits")):
            found[f"Flask, {session}"] = Stack(OnSQLAlchemy, partial(self.flask, last), last)
            for how in ("middleware", "decorator", "receipt", "async receipt"):
                receipt = "route" if "receipt" in how else None
                serve = partial(self.fastapi, how, last)
                found[f"FastAPI {how}, {session}"] = Stack(OnSQLAlchemy, serve, last, receipt)
        for atomic, mode in ((False, "autocommit"), (True, "ATOMIC_REQUESTS")):
            for how in ("Django", "Django receipt", "DRF", "DRF receipt"):
                receipt = {"Django receipt": "function", "DRF receipt": "route"}.get(how)
                serve = partial(self.django, how, atomic)
                found[f"{how}, {mode}"] = Stack(OnDjango, serve, True, receipt, not atomic)
        serve = partial(self.flask, False, receipt=True)
        found["Flask receipt"] = Stack(OnSQLAlchemy, serve, receipt="function")
        for library in (OnPsycopg, OnSQLAlchemy, OnDjango):
            name = f"a function on {library.__name__[2:]}"
            found[name] = Stack(library, partial(self.function, library, False))
            serve = partial(self.function, library, True)
            found[f"{name}, with a receipt"] = Stack(library, serve, receipt="function")
        return found

    def fastapi(self, how, commits_last, protected):
        def session():
            with orm.Session(self.engine) as db:
                yield db
                if commits_last:
                    db.commit()

        async def async_session():
            async with AsyncSession(self.async_engine) as db:
                yield db
                if commits_last:
                    await db.commit()

        def respond(db):
            status = self.run(db)
            if "receipt" in how and not protected and not self.run.has_committed:
                db.commit() if status in _STORED and db.is_active else db.rollback()
            return fastapi.Response(str(status), status)

        def route(db: Annotated[orm.Session, fastapi.Depends(session)]):
            return respond(db)

        async def async_route(db: Annotated[AsyncSession, fastapi.Depends(async_session)]):
            return await db.run_sync(respond)

        app, endpoint = fastapi.FastAPI(), async_route if "async" in how else route
        if protected and how == "middleware":
            app.add_middleware(
                semel.asgi.IdempotencyMiddleware, client=self.async_client, **_MIDDLEWARE
            )
        elif protected:
            options = {"receipt": "db"} if "receipt" in how else HOLD
            endpoint = semel.fastapi.idempotent(
                self.async_client, OPERATION, caller=lambda: ACCOUNT, **options, **_HTTP
            )(endpoint)
        app.post("/")(endpoint)
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app, raise_app_exceptions=False))
        return _poster(lambda *a, **k: self.loop.run_until_complete(client.post(*a, **k)))

    def flask(self, commits_last, protected, receipt=False):
        app = flask.Flask("differential")
        work = self._work(OnSQLAlchemy, receipt, protected and receipt, "inner")

        @app.post("/")
        def view():
            flask.g.db = orm.Session(self.engine)
            status = work(flask.g.db, self.run.request)
            return str(status), status

        @app.teardown_request
        def end_session(error):
            with flask.g.db as db:
                if commits_last and error is None:
                    db.commit()

        if protected:
            app.wsgi_app = semel.wsgi.IdempotencyMiddleware(
                app.wsgi_app, client=self.client, **_MIDDLEWARE
            )
        return _wsgi_poster(app)

    def django(self, how, atomic, protected):
        inner = how == "Django receipt"
        work = self._work(OnDjango, inner, protected and inner, "inner")

        def view(request):
            status = work(connection, self.run.request)
            return (Response if "DRF" in how else http.HttpResponse)(str(status), status=status)

        def in_one_transaction(request, view=view):
            with ExitStack() as block:
                block.enter_context(transaction.atomic())
                self.run.receipts_block = None if atomic else block
                response = view(request)
                if response.status_code not in _STORED and connection.in_atomic_block:
                    transaction.set_rollback(True)
            return response

        if "DRF" in how:
            if protected:
                options = {"receipt": "default"} if "receipt" in how else HOLD
                view = semel.drf.idempotent(
                    self.client, OPERATION, caller=lambda _: ACCOUNT, **options, **_HTTP
                )(view)
            elif "receipt" in how:
                view = in_one_transaction
            view = api_view(["POST"])(view)
        urls = types.ModuleType("urls")
        urls.urlpatterns = [path("", view)]

        class Handler(WSGIHandler):
            def get_response(self, request):
                request.urlconf = urls
                connection.settings_dict["ATOMIC_REQUESTS"] = atomic
                return super().get_response(request)

        middleware = ["semel.django.IdempotencyMiddleware"] * (protected and "Django" in how)
        with override_settings(
            MIDDLEWARE=middleware, SEMEL_IDEMPOTENCY={"client": self.client, **_MIDDLEWARE}
        ):
            return _wsgi_poster(Handler())

    def function(self, library, receipt, protected):
        work = self._work(library, receipt, protected, OPERATION)

        def call(key):
            try:
                with self._callers_transaction(library) as db:
                    return 200, str(work(db, key))
            except semel.SemelError as error:
                return 500, type(error).__name__
            except Exception:
                return 500, ""

        return call

    def _work(self, library, receipt, protected, operation):
        def work(db, key: str) -> int:
            return self.run(db)

        def in_one_transaction(db, key):
            with transaction.atomic() if library is OnDjango else _committing(db):
                return work(db, key)

        if not protected:
            return in_one_transaction if receipt else work
        options = {"receipt": "db"} if receipt else {"ignore": "db", **HOLD}
        return self.client.idempotent(operation, key=lambda key: key, scope=ACCOUNT, **options)(
            work
        )

    @contextmanager
    def _callers_transaction(self, library):
        if library is OnDjango:
            with transaction.atomic():
                yield connection
        else:
            with _committing(
                self.psycopg if library is OnPsycopg else orm.Session(self.engine)
            ) as db:
                yield db


@contextmanager
def _committing(db):
    try:
        yield db
        db.commit()
    finally:
        db.rollback()


def _wsgi_poster(app):
    return _poster(httpx.Client(transport=httpx.WSGITransport(app)).post)


def _poster(post):
    def call(key):
        try:
            response = post("http://shop/", headers={"Idempotency-Key": key})
        except sqlalchemy.exc.SQLAlchemyError:  # Flask lets a teardown's error reach the server.
            return 500, ""
        return response.status_code, response.text

    return call
