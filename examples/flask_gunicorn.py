"""A Flask payment endpoint whose workers share their idempotency keys.

gunicorn --preload --workers 2 examples.flask_gunicorn:app
curl -i localhost:8000/charges -H 'Authorization: Bearer demo' -H 'Idempotency-Key: k1' \
    --json '{"amount": 1050}'
"""

import uuid
from wsgiref.types import WSGIEnvironment

from flask import Flask, request

import semel
from semel.wsgi import IdempotencyMiddleware

ACCOUNTS = {"Bearer demo": "acct_1"}  # Stands for your authentication.

app = Flask(__name__)


@app.post("/charges")
def create_charge() -> tuple[dict[str, object], int]:
    return {"id": f"ch_{uuid.uuid4().hex}", "amount": request.get_json()["amount"]}, 201


def account(environ: WSGIEnvironment) -> str | None:
    return ACCOUNTS.get(environ.get("HTTP_AUTHORIZATION", ""))


app.wsgi_app = IdempotencyMiddleware(  # type: ignore[method-assign]
    app.wsgi_app,
    client=semel.Client(),  # Each forked worker connects for itself.
    operation="http",
    caller=account,
    on_unknown="hold",  # After a crash, do not charge again until someone has checked.
    required=True,
)
