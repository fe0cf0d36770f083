"""Each of the audit's counts can be non-zero."""

import pytest

from tests.ledger.audit import UNSETTLED, WRONG_VERDICT, Books, Record
from tests.ledger.checker import LOST_EFFECT, SECOND_EFFECT, WRONG_REPLAY
from tests.ledger.journal import Note

pytestmark = pytest.mark.fast

ONCE = Record("a/1", "pay", "ran once", 1, 1, result="ch_1")
NOT_RUN = Record("a/1", "pay", "did not run", 0, 0)
MAYBE = Record("a/1", "pay", "may have run", 0, 1, is_open=True)


@pytest.mark.parametrize(
    ("notes", "records", "counts"),
    [
        ("", [], set()),
        ("", [NOT_RUN], set()),
        ("effect", [ONCE], set()),
        ("effect repeat", [ONCE._replace(at_least=2, at_most=2)], set()),
        ("effect repeat", [ONCE], {WRONG_VERDICT}),
        ("effect", [ONCE._replace(at_least=2, at_most=2)], {WRONG_VERDICT}),
        ("effect", [], {WRONG_VERDICT}),
        ("effect effect", [ONCE], {WRONG_VERDICT, SECOND_EFFECT}),
        ("effect", [NOT_RUN], {WRONG_VERDICT, WRONG_REPLAY}),
        ("", [ONCE], {WRONG_VERDICT, WRONG_REPLAY}),
        ("effect", [ONCE._replace(result="ch_10")], {WRONG_REPLAY}),
        ("effect", [MAYBE], {UNSETTLED}),
        ("accepted", [NOT_RUN], {LOST_EFFECT}),
        ("answered", [], {LOST_EFFECT}),
    ],
)
def test_the_audit_counts(notes, records, counts):
    books = Books()
    books.read(Note(0, 1, "opened", "a/1", detail="pay"))
    for kind in notes.split():
        books.read(Note(0, 1, kind, "a/1", "pay", "ch_1"))
    problems = [*books.wrong_verdicts(records), *books.unfinished(records)]
    assert {problem.count for problem in problems} == counts


def test_a_consumers_result_need_not_name_its_effect():
    books = Books()
    books.read(Note(0, 1, "opened", "a/1", detail="nats"))
    books.read(Note(0, 1, "effect", "a/1", "nats", "nats_1"))
    assert not list(books.unfinished([ONCE._replace(operation="nats", result="true")]))
