"""A Django project with the ORM and ATOMIC_REQUESTS. Run by test_django_project.py."""

import sys
import unittest
import uuid

import django
from asgiref.sync import async_to_sync
from django.conf import settings
from django.db import connection, models, transaction
from django.http import JsonResponse
from django.test import Client, TestCase
from django.urls import path
from sqlalchemy import make_url

import semel

url = make_url(sys.argv[1])
settings.configure(
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    SECRET_KEY="test",
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends." + url.drivername.replace("sqlite", "sqlite3"),
            "NAME": url.database,
            "USER": url.username,
            "HOST": url.host,
            "PORT": url.port,
            "ATOMIC_REQUESTS": True,
        }
    },
)
django.setup()


class Payment(models.Model):
    order = models.TextField()

    class Meta:
        app_label = "shop"


with connection.schema_editor() as editor:  # It is open before Semel has looked at Django.
    editor.create_model(Payment)

client = semel.Client()


@client.idempotent("pay", key=str, scope="", on_unknown="retry")
def pay(order: str) -> int:
    return Payment.objects.create(order=order).pk


@semel.AsyncClient().idempotent("pay", key=str, scope="", on_unknown="retry")
async def pay_async(order: str) -> int:
    return (await Payment.objects.acreate(order=order)).pk


def view(request, how, order):
    payment = pay(order) if how == "sync" else async_to_sync(pay_async)(order)
    if "fail" in request.GET:
        raise RuntimeError("a later step")
    return JsonResponse({"payment": payment})


urlpatterns = [path("<how>/<order>", view)]


def state(order, wait=0):
    return client.lookup(order, operation="pay", wait=wait).state


class InProduction(unittest.TestCase):
    def test_a_later_step_raises_and_the_retry_leaves_one_row(self):
        http = Client(raise_request_exception=False)
        for how in ("sync", "async"):
            order = uuid.uuid4().hex
            assert http.post(f"/{how}/{order}?fail").status_code == 500
            answers = [http.post(f"/{how}/{order}").json()["payment"] for _ in range(2)]
            assert answers == [Payment.objects.get(order=order).pk] * 2


class InTheProjectsTests(TestCase):
    """Its transaction never commits, and must not leave every key in progress."""

    def test_a_call_completes_as_under_autocommit(self):
        pay(order := uuid.uuid4().hex)
        assert state(order) is semel.State.COMPLETED

    def test_the_outermost_block_stands_for_a_transaction(self):
        with transaction.atomic():
            with transaction.atomic():
                pay(order := uuid.uuid4().hex)
            assert state(order) is semel.State.STARTED
        assert state(order, 30) is semel.State.COMPLETED
        with transaction.atomic():
            pay(order := uuid.uuid4().hex)
            transaction.set_rollback(True)
        assert state(order, 30) is semel.State.UNKNOWN


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
