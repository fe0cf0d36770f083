"""A Django project and its tests, whose users exist only inside each test's transaction."""

import unittest

import django
from django.conf import settings

import semel

client = semel.Client()
settings.configure(
    SECRET_KEY="for tests",
    ALLOWED_HOSTS=["testserver"],
    ROOT_URLCONF=__name__,
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    INSTALLED_APPS=[f"django.contrib.{app}" for app in ("auth", "contenttypes", "sessions")],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ],
    SEMEL_IDEMPOTENCY={
        "client": client,
        "operation": "shop",
        "caller": lambda request: request.user.pk,
        "on_unknown": "hold",
    },
)
django.setup()

from django.contrib.auth.models import Group, User  # noqa: E402
from django.core.management import call_command  # noqa: E402
from django.db import connection  # noqa: E402
from django.http import JsonResponse  # noqa: E402
from django.test import TestCase, modify_settings  # noqa: E402
from django.urls import path  # noqa: E402
from rest_framework.decorators import api_view  # noqa: E402
from rest_framework.response import Response  # noqa: E402
from rest_framework.test import APIClient  # noqa: E402

import semel.drf  # noqa: E402
import semel.receipts  # noqa: E402
from semel_server.testing.sandbox import Sandbox  # noqa: E402


def add_row():
    return {"id": Group.objects.create(name=str(Group.objects.count())).pk}


@api_view(["POST"])
@semel.drf.idempotent(client, "pay", receipt="default")
def drf_view(request):
    return Response(add_row(), status=201)


urlpatterns = [path("plain", lambda request: JsonResponse(add_row())), path("drf", drf_view)]
with_middleware = modify_settings(MIDDLEWARE={"append": "semel.django.IdempotencyMiddleware"})


class Tests(TestCase):
    def setUp(self):
        self.sandbox = self.enterContext(Sandbox())
        self.api = APIClient()
        self.api.force_authenticate(user := User.objects.create(username="ann"))
        self.client.force_login(user)

    def plain(self, key, body):
        return self.client.post("/plain", body, "application/json", HTTP_IDEMPOTENCY_KEY=key)

    def drf(self, key, body):
        return self.api.post("/drf", body, format="json", HTTP_IDEMPOTENCY_KEY=key)

    def check(self, send):
        self.sandbox.check_endpoint(
            send, body={"cents": 5}, changed={"cents": 6}, count=Group.objects.count
        )

    @with_middleware
    def test_the_middleware(self):
        self.check(self.plain)
        with self.sandbox.crash(after=f"{__name__}.add_row"):
            self.plain("k", {})
        assert (self.plain("k", {}).status_code, Group.objects.count()) == (409, 4)

    def test_no_middleware(self):
        with self.assertRaisesRegex(AssertionError, "not protected"):
            self.check(self.plain)

    def test_drf_with_a_receipt(self):
        self.check(self.drf)

    def test_a_crash_in_drf(self):
        with self.sandbox.crash(after=f"{__name__}.add_row"):
            self.drf("k", {})
        assert Group.objects.count() == 0
        assert (self.drf("k", {}).status_code, Group.objects.count()) == (201, 1)


if __name__ == "__main__":
    call_command("migrate", verbosity=0)
    semel.receipts.create_table(connection)
    unittest.main()
