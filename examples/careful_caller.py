"""A caller that saves its key before sending, and looks it up before sending again.

Start examples/flask_gunicorn.py, then:

    python examples/careful_caller.py http://127.0.0.1:8000/charges invoice-1234 1050
"""

import sys
import time

import httpx

import semel
from semel.journal import Entry, KeyJournal


def send(url: str, entry: Entry, payment: object, client: semel.Client, timeout: float) -> str:
    """Return the service's answer to the payment, whichever attempt produced it."""
    headers = {"Authorization": "Bearer demo", "Idempotency-Key": entry.key}
    may_have_arrived = entry.resumed
    for _ in range(5):
        if may_have_arrived:
            record = client.lookup(entry.key, operation="http", scope="acct_1", wait=10)
            if record.result is not None:
                return f"{record.result.code} {record.result.body.decode()}"
            if record.held or record.state is semel.State.EXPIRED:
                break
            if record.state is semel.State.STARTED:
                continue
        may_have_arrived = True
        try:
            # The first request may still be on its way, so the key stays the same.
            response = httpx.post(url, json=payment, headers=headers, timeout=timeout)
            if response.is_success:
                return f"{response.status_code} {response.text}"
        except httpx.TransportError:
            pass
        time.sleep(0.5)
    raise SystemExit(f"{entry.name} is not settled. Its key {entry.key} stays in the journal.")


def pay(url: str, invoice: str, amount: int, timeout: float = 5) -> None:
    journal, payment = KeyJournal("payments.journal"), {"amount": amount}
    entry = journal.begin(invoice, payment)
    with semel.Client() as client:
        answer = send(url, entry, payment, client, timeout)
    print(answer)  # Stands for marking the invoice as settled, which must come before the release.
    journal.release(entry)


if __name__ == "__main__":
    pay(sys.argv[1], sys.argv[2], int(sys.argv[3]))
