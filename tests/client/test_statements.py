"""A read that is taken for a write can hold a key, and a write taken for a read can lose one."""

import pytest

from semel._attempt.commits.statements import Step, steps_of

pytestmark = pytest.mark.fast


@pytest.mark.parametrize(
    ("sql", "kinds"),
    [
        ('SELECT "t"."update", `into`, updated_at FROM t WHERE id IN (%s) AND (a OR b)', []),
        ("select count(*) from t where note = 'it''s; DELETE FROM t' -- insert into t", []),
        ("(SELECT 1) UNION (SELECT 2)", []),
        ("SELECT * FROM t FOR\n    UPDATE", []),
        ("SELECT * FROM t FOR NO KEY UPDATE SKIP LOCKED", []),
        ("SELECT $1, $2, $body$ update $body$", []),
        ("SET LOCAL statement_timeout = 5; SHOW server_version;", []),
        ("COPY t TO STDOUT", []),
        ("", []),
        ("SELECT transfer(1, 2)", ["call"]),
        ('SELECT * FROM bank."Transfer" (1, 2)', ["call"]),
        ("/* app:shop */\n\tinsert into t values (1)", ["write"]),
        ("WITH moved AS (UPDATE t SET a = 1 RETURNING a) SELECT * FROM moved", ["write"]),
        ("WITH old AS (SELECT 1) DELETE\nFROM t", ["write"]),
        ("SELECT * INTO copy FROM t", ["write"]),
        ("SET x = 1; REPLACE INTO t VALUES (1)", ["write"]),
        ("CALL transfer(1, 2)", ["write"]),
        ("DO $$ BEGIN PERFORM 1; END $$", ["write"]),
        ("COPY t FROM STDIN", ["write"]),
        ("BEGIN; UPDATE t SET a = 1; COMMIT", ["write", "commit"]),
        ("CREATE TRIGGER a AFTER INSERT ON t BEGIN DELETE FROM u; END", ["write"]),
        ("ROLLBACK WORK", ["rollback"]),
    ],
)
def test_what_a_statement_does(sql, kinds):
    assert [step.kind for step in steps_of(sql)] == kinds


@pytest.mark.parametrize("name", ["s1_x2", '"s1_x2"', "`s1_x2`", "S1_X2"])
def test_a_savepoint_has_one_name_however_it_is_quoted(name):
    sql = f"SAVEPOINT {name}; ROLLBACK TO SAVEPOINT {name}; RELEASE {name}"
    kinds = ("savepoint", "rollback to", "release")
    assert steps_of(sql) == tuple(Step(kind, "s1_x2") for kind in kinds)
