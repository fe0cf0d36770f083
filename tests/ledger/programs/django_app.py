"""Django's middleware under `hold`. The provider gets no key, so a second run charges twice."""

import json

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

import semel
from tests.ledger.programs import shop

settings.configure(
    ALLOWED_HOSTS=["127.0.0.1"],
    ROOT_URLCONF=__name__,
    MIDDLEWARE=["semel.django.IdempotencyMiddleware"],
    SEMEL_IDEMPOTENCY={
        "client": semel.Client(**shop.TIMEOUTS),
        "operation": "django",
        "caller": lambda request: request.headers["X-Account"],
        "labels": lambda request, body: {"order": json.loads(body)["order"]},
        "on_unknown": "hold",
    },
)


def pay(request):
    payment = f"{request.headers['X-Account']}/{json.loads(request.body)['order']}"
    with shop.noted():
        return HttpResponse(shop.call_provider("django", payment), status=201)


urlpatterns = [path("payments", pay)]
app = get_wsgi_application()
