"""Each count can be non-zero, and a death excuses only what it should."""

import subprocess
import sys

import pytest

from tests.ledger.checker import (
    HANDLER_FAILED,
    KNOWERS_DIED,
    LOST_EFFECT,
    NEEDLESS_DOUBT,
    SECOND_EFFECT,
    SERVICE_KILLED,
    WRONG_REPLAY,
    Checker,
)
from tests.ledger.journal import Journal, Note, Reader
from tests.support.programs import ROOT

pytestmark = pytest.mark.fast

PIDS = {"run": 1, "worker": 2, "other": 3, "server": 4, "service": 5, "replacement": 6}
ABOUT_PROCESSES = ("stopping", "killed", "exited", "serves")
RUNNING = "worker granted 1; worker began 1; run effect ch_1"
FINISHED = f"{RUNNING}; worker finished 1"
HELD = "run held; run closed held"
RERUN = "other granted 2; other reran 2; other finished 2; run answered ch_1; run closed answered"
TWO_QUEUED = "run opened pay b/1; worker queued A; worker granted 1"
BEHIND_GATEWAY = f"service serves {PIDS['worker']}; worker granted 1"


def check(script):
    """Each entry is `WHO KIND [DETAIL [PAYMENT]]`, and comes a second after the one before."""
    checker, problems = Checker(), []
    for time, entry in enumerate(f"run opened pay; {script}".split(";")):
        who, kind, *rest = entry.split()
        detail, payment = [*rest, *["-", "a/1"][len(rest) :]]
        payment = "-" if kind in ABOUT_PROCESSES else payment
        step = "-" if kind in ("opened", "closed", *ABOUT_PROCESSES) else "pay"
        problems += checker.read(Note(time, PIDS[who], kind, payment, step, detail))
    assert checker.counts.total() == len(problems)
    return checker, problems


def test_a_plain_payment_is_no_problem_and_is_forgotten():
    checker, problems = check(
        f"{FINISHED}; run answered ch_1; run answered ch_1; run closed answered"
    )
    assert (problems, checker.stories, checker.endings) == ([], {}, {"answered": 1})


@pytest.mark.parametrize(
    ("count", "script"),
    [
        (SECOND_EFFECT, f"{FINISHED}; run effect ch_2; run answered ch_1; run closed answered"),
        (SECOND_EFFECT, f"{FINISHED}; run answered ch_1; run closed answered; run effect ch_2"),
        (SECOND_EFFECT, f"{RUNNING}; worker killed; run effect ch_2; {HELD}"),
        (LOST_EFFECT, "run answered; run closed answered"),
        (LOST_EFFECT, f"{FINISHED}; run closed gave_up"),
        (WRONG_REPLAY, f"{FINISHED}; run answered ch_1; run answered; run closed answered"),
        (WRONG_REPLAY, f"{FINISHED}; run answered ch_9; run closed answered"),
        (WRONG_REPLAY, f"{FINISHED}; run answered ch_1; run refused mismatch; run closed refused"),
    ],
)
def test_effects_and_answers_are_counted(count, script):
    assert [problem.count for problem in check(script)[1]] == [count]


@pytest.mark.parametrize(
    ("reason", "script"),
    [
        (HANDLER_FAILED, f"{RUNNING}; worker failed 1; {HELD}"),
        (HANDLER_FAILED, f"{RUNNING}; worker failed 1; {RERUN}"),
        (KNOWERS_DIED, f"{RUNNING}; worker killed; {HELD}"),
        (KNOWERS_DIED, f"{FINISHED}; worker killed; {RERUN}"),
        (KNOWERS_DIED, f"worker killed; worker exited; worker owned 1; {HELD}"),
        (KNOWERS_DIED, f"{FINISHED}; server heard; worker killed; server killed; {HELD}"),
        (KNOWERS_DIED, f"{FINISHED}; worker stopping 1; worker exited; {HELD}"),
        (
            KNOWERS_DIED,
            f"{TWO_QUEUED}; worker queued B b/1; worker began 1 b/1; worker killed; {HELD}",
        ),
        (SERVICE_KILLED, f"{BEHIND_GATEWAY}; service began 1; service killed; {HELD}"),
        (SERVICE_KILLED, f"{BEHIND_GATEWAY}; service killed; {HELD}"),
    ],
)
def test_doubt_with_a_good_reason(reason, script):
    checker, problems = check(script)
    assert (problems, checker.good_reasons) == ([], {reason: 1})


@pytest.mark.parametrize(
    ("why", "script"),
    [
        ("finished, and its owner (2) was alive", f"{FINISHED}; run answered ch_1; {HELD}"),
        ("finished, and its owner (2) was alive", f"{FINISHED}; {RERUN}"),
        ("finished, and its owner (2) was alive", f"{FINISHED}; other killed; {HELD}"),
        ("was alive", f"{FINISHED}; run held; worker killed; {HELD}"),
        ("never began, and its owner (2) was alive", f"worker owned 1; {HELD}"),
        ("exited without waiting", f"{FINISHED}; worker stopping 4; worker exited; {HELD}"),
        ("a server that had its result (4)", f"{FINISHED}; server heard; worker killed; {HELD}"),
        ("no attempt came before", f"worker killed; {HELD}"),
        (
            "claimed before its turn",
            f"{TWO_QUEUED}; worker queued A b/1; worker began 1 b/1; worker killed; {HELD}",
        ),
        (
            "finished, and its owner (2) was alive",
            f"{BEHIND_GATEWAY}; service began 1; service finished 1; service killed; {HELD}",
        ),
        (
            "never began, and its owner (2) was alive",
            f"service serves 2; service killed; service exited; replacement serves 2;"
            f"worker granted 1; {HELD}",
        ),
    ],
)
def test_doubt_with_no_good_reason(why, script):
    [problem] = check(script)[1]
    assert problem.count == NEEDLESS_DOUBT
    assert why in problem.why


def test_an_earlier_death_does_not_excuse_a_later_loss():
    second = "other granted 2; other reran 2; other finished 2"
    third = "replacement granted 3; replacement reran 3; run answered ch_1; run closed answered"
    checker, [problem] = check(f"{RUNNING}; worker killed; {second}; {third}")
    assert "attempt 2 finished" in problem.why
    assert checker.good_reasons == {KNOWERS_DIED: 1}


def test_the_reader_waits_for_a_line_to_end(tmp_path):
    path = tmp_path / "journal"
    journal, reader = Journal(path), Reader(path)
    journal.note("answered", "a/1", detail="two words", pid=7)
    journal.close()
    with path.open("ab", buffering=0) as file:
        file.write(b"1.5 8 held a/")
        assert [note[1:] for note in reader.new_notes()] == [
            (7, "answered", "a/1", "-", "two words")
        ]
        file.write(b"2 pay -\n")
    assert list(reader.new_notes()) == [Note(1.5, 8, "held", "a/2", "pay", "-")]


def test_the_checker_imports_nothing_from_semel():
    code = "import sys, tests.ledger.checker; print([m for m in sys.modules if 'semel' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "[]\n"
