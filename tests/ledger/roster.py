"""Every application by name, and those that each kind of run has by default."""

from tests.ledger.apps import App, Celery, Django, FastApi, Nats, Node, Orders
from tests.ledger.grpc_apps import Go, Java

APPS: dict[str, type[App]] = {
    app.name: app for app in [FastApi, Orders, Django, Node, Go, Java, Celery, Nats]
}
WITH_RETRIES = ("fastapi", "django", "node", "go", "java", "celery", "nats")
# `fastapi` charges before it commits, which only a retry can finish.
UNATTENDED = ("orders", "django", "node", "celery", "nats")
