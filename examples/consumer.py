"""A consumer that ships each order once, however often the broker delivers it.

Standard input stands in for the broker, with one message on each line:

    printf '{"id": "order-1", "item": "lamp"}\\n%.0s' 1 2 | python examples/consumer.py
"""

import json
import sys
from itertools import islice

import semel


class UnknownItem(Exception):
    pass


def ship(line: str) -> None:
    order = json.loads(line)
    if order["item"] not in ("lamp", "desk"):
        raise UnknownItem(order["item"])
    print(f"shipping a {order['item']} for {order['id']}")


def main() -> None:
    with semel.Client() as client:
        while lines := list(islice(sys.stdin, 100)):
            deliveries = client.consume(
                "ship",
                lines,
                ship,
                key=lambda line: json.loads(line)["id"],
                scope="",
                payload=json.loads,
                on_unknown="hold",
                final_on=UnknownItem,
            )
            for delivery in deliveries:
                print(delivery.action, f"({delivery.status})", delivery.message.strip())


if __name__ == "__main__":
    main()
