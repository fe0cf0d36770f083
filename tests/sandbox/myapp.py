"""What the how-to of an order takes for granted. Its provider charges as often as it is asked."""

from typing import Annotated

from celery import Celery
from celery.app.trace import trace_task
from fastapi import Header, HTTPException
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

queue = Celery("order-howto", broker="memory://", set_as_current=False)
queue.conf.update(task_default_queue="order-howto", task_ignore_result=True)
Sessions = sessionmaker()


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    cents: Mapped[int]
    state: Mapped[str]


def get_db():
    with Sessions() as db:
        yield db


def current_user():
    return "ann"


def signed_by_provider(signature: Annotated[str, Header()]):
    if signature != "genuine":
        raise HTTPException(401)
    return "provider"


class Provider:
    def __init__(self):
        self.charges = []
        self.times_out = False

    def charge(self, cents, *, reference, order_id):
        name = f"ch_{len(self.charges)}"
        self.charges.append({"id": name, "reference": reference, "order_id": order_id})
        if self.times_out:
            raise TimeoutError
        return name

    def find(self, *, reference):
        return next((it["id"] for it in self.charges if it["reference"] == reference), None)


class Carrier:
    def __init__(self):
        self.shipments = {}

    def ship(self, order_id, *, idempotency_key):
        self.shipments[idempotency_key] = order_id
        return f"parcel_{order_id}"


provider, carrier = Provider(), Carrier()


def work() -> int:
    """A worker, in the test's thread, that gives each waiting message one turn and says how many.

    As with `acks_late`, a message whose task crashes goes back to the queue.
    """
    with queue.connection_for_read() as connection, connection.SimpleQueue("order-howto") as inbox:
        messages = [inbox.get_nowait() for _ in range(inbox.qsize())]
        try:
            for message in messages:
                args, kwargs, canvas = message.decode()
                request = {**message.headers, **canvas, "args": args, "kwargs": kwargs}
                request |= {"called_directly": False, "delivery_info": message.delivery_info}
                task = queue.tasks[request["task"]]
                trace_task(task, request["id"], args, kwargs, request, app=queue)
                message.ack()
        finally:
            for message in messages:
                if not message.acknowledged:
                    message.requeue()
    return len(messages)
