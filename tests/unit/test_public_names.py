"""What users may import. A name that leaves this list needs an upgrade step in the changelog."""

import ast
import pkgutil
from importlib.util import find_spec
from pathlib import Path

import pytest

import semel

PUBLIC = {
    "semel": """
        NOTHING_HAPPENED AlreadyFinishedError AsyncAttempt AsyncClient Attempt AuthError Checkpoint
        Claim Client Delivery ExpiredError InProgressError InvalidArgumentError LeaseLostError
        MismatchError Outcome OutcomeUnknownError ReceiptError Record Result ResultOmittedError
        SemelError State StoredError Tracked UnavailableError UnknownNamespaceError Work current
        AsyncReconciler Doubt Findings Reconciler Unrecorded downstream_key
        limits observed receipts track wire_scope
    """,
    "semel.asgi": "IdempotencyMiddleware",
    "semel.celery": "idempotent",
    "semel.django": "IdempotencyMiddleware",
    "semel.drf": "idempotent",
    "semel.fastapi": "idempotent",
    "semel.fingerprint": "FingerprintError canonical_json json_fingerprint value_fingerprint",
    "semel.httpx": """
        AsyncIdempotencyClient AsyncIdempotencyTransport IdempotencyClient IdempotencyTransport
    """,
    "semel.interceptor": "AsyncIdempotencyInterceptor IdempotencyInterceptor",
    "semel.journal": "Entry JournalError KeyJournal ReleasedError",
    "semel.outbound": "AsyncIdempotencyClientInterceptor IdempotencyClientInterceptor",
    "semel.receipts": "acreate_table aerase aprune create_table erase find prune schema",
    "semel.wsgi": "IdempotencyMiddleware",
}
# All that these define is public.
WHOLE = {"semel.errors", "semel.limits", "semel.model", "semel.v1"}


@pytest.mark.parametrize("module", PUBLIC)
def test_a_module_exports_exactly_its_public_names(module):
    # Read, not imported: DRF cannot be imported before Django has its settings.
    [exported] = [
        ast.literal_eval(node.value)
        for node in ast.parse(Path(find_spec(module).origin).read_text()).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    ]
    assert set(exported) == set(PUBLIC[module].split())


def test_every_other_module_is_marked_as_internal():
    modules = [
        f"{package.__name__}.{found.name}"
        for package in (semel, semel.receipts)
        for found in pkgutil.iter_modules(package.__path__)
    ]
    assert {name for name in modules if "._" not in name} == PUBLIC.keys() - {"semel"} | WHOLE


def test_errors_and_results_stay_where_task_queues_have_pickled_them():
    assert (semel.MismatchError.__module__, semel.Result.__module__) == (
        "semel.errors",
        "semel.model",
    )
