"""A shop's records, one of each kind, for the console to show."""

import json
import time
from contextlib import suppress

import semel
from semel import Checkpoint, Result

JSON = (("content-type", "application/json"),)
# The shortest lease there is.
BRIEF = 0.1

HELD = [
    ("order-48213", "charge", "cus_7Hq2", "The card network did not answer in 30 s"),
    ("order-48240", "charge", "cus_Lm91", "Connection reset by the provider"),
    ("refund-9917", "refund", "cus_7Hq2", "The provider answered 502"),
    ("order-48302", "charge", "cus_Xe40", "The card network did not answer in 30 s"),
    ("payout-2210", "payout", "shop_Oslo", "The bank closed the connection"),
]


def write_payments(client: semel.Client) -> None:
    for number in range(40):
        account = ("cus_7Hq2", "cus_Lm91", "cus_Xe40", "cus_Pa55", "cus_Rt08")[number % 5]
        key, scope = f"order-{48100 + number}", f"charge:{account}"
        client.complete(key, _start(client, key, scope), _charge(number), scope=scope)

    for key, operation, account, message in HELD:
        scope = f"{operation}:{account}"
        token = client.claim(key, scope=scope, fingerprint=key, on_unknown="hold").token
        client.fail(key, token, "unknown", message=message, scope=scope)

    key, scope = "order-48177", "charge:cus_Pa55"
    declined = Result(code=402, headers=JSON, body=b'{"error":"card_declined"}')
    client.fail(key, _start(client, key, scope), "final", declined, scope=scope)

    # A worker stalls past its lease, another charges the card, and the first then does so too.
    key, scope = "order-48188", "charge:cus_Lm91"
    stalled = _start(client, key, scope, BRIEF)
    time.sleep(2 * BRIEF)
    client.complete(key, _start(client, key, scope), _charge(88), scope=scope)
    with suppress(semel.LeaseLostError):
        client.complete(key, stalled, _charge(89), scope=scope)

    for key in ("order-48410", "order-48411"):
        _start(client, key, "charge:cus_Rt08", 3600)


def write_shipping(client: semel.Client) -> None:
    for number in range(12):
        key, scope = f"parcel-{700 + number}", "ship:cus_7Hq2"
        client.complete(key, _start(client, key, scope), Result(body=b'"booked"'), scope=scope)

    # A worker dies between two steps.
    key, scope = "parcel-731", "ship:cus_Xe40"
    token = client.claim(key, scope=scope, fingerprint=key, lease=BRIEF, on_unknown="hold").token
    client.renew(key, token, scope=scope, lease=BRIEF, checkpoint=Checkpoint(1, b'{"label":true}'))

    key, scope = "parcel-735", "notify:cus_Pa55"
    client.fail(key, _start(client, key, scope), "unknown", message="SMTP timeout", scope=scope)


def _start(client: semel.Client, key: str, scope: str, lease: float | None = None) -> str:
    return client.claim(key, scope=scope, fingerprint=key, lease=lease).token


def _charge(number: int) -> Result:
    charge = {"id": f"ch_{3100 + number}", "amount": 1999 + 250 * number, "currency": "eur"}
    return Result(code=201, headers=JSON, body=json.dumps(charge, separators=(",", ":")).encode())


BY_NAMESPACE = {"payments": write_payments, "shipping": write_shipping}
