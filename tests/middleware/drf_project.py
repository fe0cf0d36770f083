"""A DRF site. /stock/ is behind the middleware, set up as its how-to says. The rest is the code
of docs/how-to/drf.md."""

import os
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import django
import psycopg
from django.conf import settings
from psycopg.conninfo import conninfo_to_dict

from tests.middleware.workers import note_charge, reach
from tests.support.snippets import blocks

exec(blocks("http-middleware.md")[2], stock := {})
url = conninfo_to_dict(os.environ["DATABASE_URL"])
database = {name.upper(): url.get(name, "") for name in ["host", "port", "user", "password"]}
database |= {"ENGINE": "django.db.backends.postgresql", "NAME": url["dbname"]}
settings.configure(
    SECRET_KEY="test",
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    INSTALLED_APPS=[
        *(f"django.contrib.{app}" for app in ("auth", "contenttypes", "sessions")),
        "rest_framework.authtoken",
    ],
    DATABASES={"default": database | {"ATOMIC_REQUESTS": "ATOMIC_REQUESTS" in os.environ}},
    MIDDLEWARE=[*stock["MIDDLEWARE"], f"{__name__}.impersonation"],
    SEMEL_IDEMPOTENCY=stock["SEMEL_IDEMPOTENCY"]
    | {"when": lambda request: request.path.startswith("/stock/")},
    REST_FRAMEWORK={
        "DEFAULT_AUTHENTICATION_CLASSES": [
            "rest_framework.authentication.TokenAuthentication",
            "rest_framework.authentication.SessionAuthentication",
        ],
        "DEFAULT_PERMISSION_CLASSES": [f"{__name__}.NotSuspended"],
    },
)
django.setup()


class NotSuspended:
    def has_permission(self, request, view):
        return request.user.is_authenticated and "X-Suspended" not in request.headers


# ruff: noqa: E402
from django.contrib.auth import login
from django.contrib.auth.models import User
from django.core import asgi, management, wsgi
from django.db import DatabaseError, connection, models, transaction
from django.http import HttpResponse
from django.urls import path
from django.views.decorators.http import require_GET
from rest_framework import exceptions, generics, serializers, viewsets
from rest_framework.authentication import BaseAuthentication, TokenAuthentication
from rest_framework.authtoken.models import Token
from rest_framework.decorators import (
    api_view,
    authentication_classes,
    permission_classes,
    throttle_classes,
)
from rest_framework.response import Response
from rest_framework.throttling import UserRateThrottle

import semel
from semel.drf import idempotent


class Payment(models.Model):
    cents = models.IntegerField()

    class Meta:
        app_label, db_table = "shop", "payments"

    def save(self, **options):
        super().save(**options)
        reach("before the commit")
        transaction.on_commit(lambda: reach("after the commit"))
        if self.cents == 0:
            raise serializers.ValidationError("declined after the write")
        if self.cents < 0:
            raise OSError


class PaymentSerializer(serializers.ModelSerializer):
    class Meta:
        model, fields = Payment, ["id", "cents"]


def impersonation(get_response):
    def middleware(request):
        if name := request.headers.get("X-Impersonate"):
            request.user = User.objects.get(username=name)
        return get_response(request)

    return middleware


def log_in(request, name):
    login(request, User.objects.get(username=name))
    return HttpResponse()


@api_view(["POST"])
def whoami(request):
    return Response(f"{request.user} by {type(request.successful_authenticator).__name__}")


def swallow(request, how):
    """Writes a row, meets an error or asks for a rollback, and answers 200."""
    with transaction.atomic() if "own" in request.GET else nullcontext():
        row = Payment.objects.create(cents=1)
        if how == "asked":
            transaction.set_rollback(True)
        else:
            with (
                suppress(DatabaseError),
                transaction.atomic() if how == "nested" else nullcontext(),
            ):
                if how == "raw":
                    connection.cursor().execute("SELECT 1 / 0")
                Payment.objects.create(id=row.id, cents=1)
    return HttpResponse(row.id)


class Devices(BaseAuthentication):
    """Its users are rows of another table, with the id of one of the site's own users."""

    def authenticate(self, request):
        if "X-Device" in request.headers:
            return Payment(id=User.objects.get(username="ann").id), None


@api_view(["POST"])
@authentication_classes([Devices, TokenAuthentication])
@permission_classes([])
@idempotent(semel.Client(), "kinds", on_unknown="hold")
def kind_of_user(request):
    return Response(type(request.user).__name__)


@api_view(["POST"])
@idempotent(semel.Client(), "commits", receipt="default")
def commits(request, then):
    """Commits a row in a block of its own, unless only Django opens one."""
    if then == "get_or_create":
        Payment.objects.get_or_create(cents=Payment.objects.count() + 1000)
        raise OSError
    if then == "as_sql":
        Payment.objects.create(cents=1)
        connection.cursor().execute("COMMIT")
        raise OSError
    with transaction.atomic(durable=then == "durable"):
        row = Payment.objects.create(cents=1)
    reach("before the response")
    if then == "declines":
        raise exceptions.ValidationError("wrong PIN")
    if then == "raises":
        raise OSError
    with psycopg.connect(os.environ["DATABASE_URL"]) as worker:
        seen = worker.execute("SELECT 1 FROM payments WHERE id = %s", [row.id]).fetchall()
    return Response(bool(seen), status=201)


@api_view(["POST"])
@idempotent(semel.Client(), "swallows", receipt="default")
def swallows(request, how):
    if "audit" in request.GET:
        Payment.objects.create(cents=2)
    return swallow(request, how)


class OneADay(UserRateThrottle):
    rate = "1/day"

    def get_cache_key(self, request, view):
        return request.get_full_path()


@api_view(["POST"])
@throttle_classes([OneADay])
@idempotent(semel.Client(), "daily", on_unknown="hold")
def daily(request):
    return Response(Payment.objects.create(cents=1).id, status=201)


class HasRows(NotSuspended):
    def has_permission(self, request, view):
        return User.objects.exists() and super().has_permission(request, view)


class Daily(generics.CreateAPIView):
    serializer_class = PaymentSerializer
    throttle_classes = (OneADay,)
    permission_classes = (HasRows,)

    @idempotent(semel.Client(), "daily generic", receipt="default")
    def create(self, request):
        return super().create(request)


class Accounts(viewsets.ViewSet):
    def create(self, request):
        return Response(f"{request.user} in {self.action}")


if "payments" not in connection.introspection.table_names():
    management.call_command("migrate", verbosity=0)
    with connection.schema_editor() as editor:
        editor.create_model(Payment)
    semel.receipts.create_table(connection)
    for name in ["ann", "bob"]:
        Token.objects.create(key=name, user=User.objects.create(username=name))
connection.close()

provider = SimpleNamespace(charge=lambda cents, key: note_charge() or {"id": key})
exec("\n".join(blocks("drf.md")), how_to := dict(globals()))
urlpatterns = [
    path("payments", how_to["Payments"].as_view({"post": "create"})),
    path("charges", how_to["charge"]),
    path("login/<name>", log_in),
    path("commits/<then>", commits),
    path("swallows/<how>", swallows),
    path("daily", daily),
    path("daily/generic", Daily.as_view()),
    path("kind", kind_of_user),
    path("stock/swallow/<how>", swallow),
    path("stock/whoami", whoami),
    path("stock/accounts", Accounts.as_view({"post": "create"})),
    path("stock/hidden", lambda request: whoami(request)),
    path("stock/plain", lambda request: HttpResponse(str(request.user))),
    path("stock/page", require_GET(lambda request: HttpResponse())),
    path("stock/gone", lambda request: HttpResponse(status=404)),
]
on_wsgi, on_asgi = wsgi.get_wsgi_application(), asgi.get_asgi_application()
