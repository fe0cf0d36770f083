"""A wrong option stops every middleware and interceptor at its start, and is named."""

from functools import partial

import pytest
from django.core.exceptions import ImproperlyConfigured

import semel
from semel import asgi, django, interceptor, wsgi
from tests.middleware.apps import django_settings

HTTP = [
    partial(asgi.IdempotencyMiddleware, print, client=semel.AsyncClient()),
    partial(wsgi.IdempotencyMiddleware, print, client=semel.Client()),
    partial(django.IdempotencyMiddleware, print, client=semel.Client()),
]
GRPC = [
    partial(interceptor.IdempotencyInterceptor, client=semel.Client()),
    partial(interceptor.AsyncIdempotencyInterceptor, client=semel.AsyncClient()),
]
GOOD = {"operation": "shop", "caller": print, "on_unknown": "hold"}


async def asynchronous(_):
    pass


def assert_refused(kinds, options, cause):
    with django_settings():
        for kind in kinds:
            kind(**GOOD)
            with pytest.raises((TypeError, ValueError, ImproperlyConfigured), match=cause):
                kind(**GOOD | options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"operation": None}, r'operation is required.*operation="(http|grpc)" keeps'),
        ({"operation": ""}, "operation"),
        ({"on_unknown": None}, "on_unknown is required"),
        ({"on_unknown": "Retry"}, "on_unknown must be"),
        ({"reconcile": print}, "not both"),
        ({"ignore_fields": ["sent_at"]}, "JSON Pointer"),
        ({"requierd": True}, "requierd"),
        ({"required": "false"}, "required must be"),
        ({"client": "127.0.0.1:50051"}, "client must be"),
        ({"caller": "ann"}, "caller must be"),
        ({"guests": "yes"}, "guests must be"),
        ({"public": True}, "public must be"),
        ({"when": asynchronous}, "when must not be async"),
        ({"lease": 0}, "lease"),
        ({"lease": 2 * 86400}, "lease"),
        ({"wait": 61}, "wait"),
        ({"retention": 0}, "retention"),
        ({"enforce": "no"}, "enforce"),
        ({"compare_headers": "X-Tenant, X-Region"}, "compare_headers"),
    ],
)
def test_shared_options(options, cause):
    assert_refused(HTTP + GRPC, options, cause)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"methods": []}, "methods"),
        ({"methods": "POST, PUT"}, "methods"),
        ({"max_body": "1MB"}, "max_body"),
        ({"ignore_headers": ["hots"]}, "ignore_headers names hots"),
        ({"key_header": ""}, "key_header"),
        ({"key": "id"}, "key must be"),
        ({"key": []}, "key must not be"),
        ({"key": ["/id", 1]}, "key must be"),
        ({"key": ["/id", "X Shop"]}, "key must name headers"),
        ({"classify": "unused"}, "classify must be"),
        ({"classify": {"4xx": "unused"}}, "classify.4xx: the status"),
        ({"classify": [{"status": 302}]}, "rule 1: the verdict"),
        ({"classify": [{"verdict": "unused"}]}, "needs a status"),
        ({"classify": [{"status": 302, "contain": "/login"}]}, "has 'contain'"),
        ({"classify": [{"status": 302, "contains": "/login"}]}, "needs a header or a pointer"),
        ({"classify": [{"header": "A", "pointer": "/a"}]}, "header or pointer, not both"),
        ({"classify": [{"pointer": "errors", "verdict": "unused"}]}, "pointer must be"),
        ({"key": "/id", "key_header": "X-Id"}, "key or key_header"),
        ({"key_only": True, "ignore_fields": ["/a"]}, "key_only"),
        ({"key_only": True, "on_unknown": "hold"}, "a forged delivery"),
        ({"key_only": True, "on_unknown": "retry"}, "key_only needs when="),
        ({"challenge": "Bearer\r\nX: 1"}, "challenge"),
    ],
)
def test_http_options(options, cause):
    assert_refused(HTTP, options, cause)


def test_the_blocking_interceptor_takes_no_async_callback():
    assert_refused(GRPC[:1], {"caller": asynchronous}, "caller must not be async")
