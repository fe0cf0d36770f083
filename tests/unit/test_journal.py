import multiprocessing
import os
import signal
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from semel import MismatchError
from semel._values.keys import key_hash
from semel.journal import Entry, JournalError, KeyJournal, ReleasedError

spawn = multiprocessing.get_context("spawn")
PAYMENT = {"amount": 1050, "currency": "EUR"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys #1?.db"


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def test_a_name_keeps_its_key_until_it_is_released(path):
    journal = KeyJournal(path)
    first = journal.begin("invoice-1", PAYMENT)
    again = KeyJournal(path).begin("invoice-1", {"currency": "EUR", "amount": 1050.0})
    assert uuid.UUID(first.key).version == 4
    assert (again.key, first.resumed, again.resumed) == (first.key, False, True)
    other = journal.begin("invoice-2'; --\0", PAYMENT)
    assert [entry.key for entry in journal.pending()] == [first.key, other.key]

    journal.release(first)
    second = journal.begin("invoice-1", {"amount": 1})
    journal.release(first)
    assert second.key != first.key
    assert [entry.key for entry in journal.pending()] == [other.key, second.key]


def test_an_operation_that_was_released_gets_no_second_key(path):
    journal = KeyJournal(path)
    entry = journal.begin("invoice-1", PAYMENT)
    journal.release(entry)  # As a `finally` does after a timeout.
    journal.release(journal.begin("invoice-1", {"amount": 1}))
    with pytest.raises(ReleasedError, match="new name") as refused:
        KeyJournal(path).begin("invoice-1", PAYMENT)
    assert refused.value.entry == replace(entry, resumed=True)
    with pytest.raises(ReleasedError), journal.sending("invoice-1", PAYMENT):
        pytest.fail("the block ran")
    assert journal.pending() == []


def test_a_changed_payload_is_refused_and_the_entry_kept(path):
    @dataclass
    class Payment:
        amount: Decimal
        at: int

    journal = KeyJournal(path)
    entry = journal.begin("invoice-1", Payment(Decimal(10), 1), ignore_fields=["/at"])
    with pytest.raises(MismatchError, match=key_hash(entry.key)):
        journal.begin("invoice-1", Payment(Decimal(99), 1), ignore_fields=["/at"])
    again = journal.begin("invoice-1", Payment(Decimal(10), 2), ignore_fields=["/at"])
    assert again.key == entry.key


@pytest.mark.parametrize("name", ["", None])
def test_a_missing_name_is_refused(path, name):
    with pytest.raises(ValueError, match="name"):
        KeyJournal(path).begin(name, PAYMENT)


def test_threads_and_processes_agree_on_every_key(path):
    children = []
    for number in range(3):
        arguments = (path, path.with_name(f"keys-{number}"))
        children.append(spawn.Process(target=begin_from_threads, args=arguments))
        children[-1].start()
    for child in children:
        child.join(120)
    expected = {f"{entry.name} {entry.key}" for entry in KeyJournal(path).pending()}
    assert len(expected) == 10
    for number in range(3):
        assert set(path.with_name(f"keys-{number}").read_text().splitlines()) == expected


def begin_from_threads(path, report):
    journal = KeyJournal(path)
    with ThreadPoolExecutor(4) as pool:
        entries = pool.map(lambda n: journal.begin(str(n // 4), PAYMENT), range(40))
        report.write_text("\n".join(f"{entry.name} {entry.key}" for entry in entries))


def begin_for_ever(path, prefix, pipe):
    journal = KeyJournal(path)
    for number in range(10**9):
        entry = journal.begin(f"{prefix}-{number}", PAYMENT)
        pipe.send((entry.name, entry.key))


def test_every_key_handed_out_survives_a_kill(path):
    sent = {}
    for round_ in range(3):
        ours, theirs = spawn.Pipe()
        child = spawn.Process(target=begin_for_ever, args=(path, round_, theirs))
        child.start()
        theirs.close()
        sent.update(ours.recv() for _ in range(5))
        child.kill()
        child.join()
    journal = KeyJournal(path)
    assert {name: journal.begin(name, PAYMENT).key for name in sent} == sent


def fork_while_writing(path):
    journal = KeyJournal(path)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [journal.begin(str(n), PAYMENT) for n in range(30)])
        for number in range(5):
            if (pid := os.fork()) == 0:
                try:
                    signal.alarm(30)
                    journal.begin(f"child-{number}", PAYMENT)
                finally:
                    os._exit(0)
            os.waitpid(pid, 0)
        writing.result()


def test_a_fork_while_another_thread_writes(path):
    # In a process of its own: other tests' gRPC threads make this one unsafe to fork.
    parent = spawn.Process(target=fork_while_writing, args=(path,))
    parent.start()
    parent.join()
    assert len(KeyJournal(path).pending()) == 35


def test_format_1_opens(path):
    run_sql(
        path,
        """
        PRAGMA application_id = 1399156076;
        PRAGMA user_version = 1;
        CREATE TABLE entries (name TEXT PRIMARY KEY, key TEXT NOT NULL,
                              fingerprint TEXT NOT NULL, created_at TEXT NOT NULL);
        INSERT INTO entries VALUES ('invoice-1', '8e03978e-40d5-43e8-bc93-6894a57f9324',
            'v1:77eb9825b2863d15223815bd9c46ffffeaee49642a82fcfeb75a746a5e5f0979',
            '2026-01-02T03:04:05+00:00');
        """,
    )
    key, at = "8e03978e-40d5-43e8-bc93-6894a57f9324", datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)
    assert KeyJournal(path).begin("invoice-1", PAYMENT) == Entry("invoice-1", key, at, True)


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda path: path.write_text("some notes\n" * 20), "not a database"),
        (lambda path: run_sql(path, "CREATE TABLE entries (a)"), "another program"),
        (lambda path: KeyJournal(path) and run_sql(path, "PRAGMA user_version = 2"), "newer Semel"),
    ],
)
def test_a_file_that_is_not_this_journal_is_refused_and_untouched(path, prepare, cause):
    prepare(path)
    before = path.read_bytes()
    with pytest.raises(JournalError, match=cause):
        KeyJournal(path)
    assert path.read_bytes() == before


def test_a_journal_that_vanishes_gives_no_fresh_key(path):
    journal = KeyJournal(path)
    path.unlink()
    with pytest.raises(JournalError, match="cannot use"):
        journal.begin("invoice-1", PAYMENT)
