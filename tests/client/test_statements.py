"""A read that is taken for a write can hold a key, and a write taken for a read can lose one."""

import pytest

from semel import ReceiptError
from semel._attempt.commits.statements import SqlStep, refuse_commit, steps_of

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
        ("WITH t (a, b) AS (SELECT 1, 2) SELECT abs(a) FROM t, unnest(x) AS u(c)", []),
        ("SELECT pg_catalog.version(), CAST(a AS numeric(9, 2)), b::varchar(3)", []),
        ("SELECT pg_notify('paid', '1')", ["call"]),
        ("SELECT bank.lower(1)", ["call"]),
        ('SELECT "bank"."round"(1)', ["call"]),
        ("SELECT * FROM transfer(a, b) AS (id int)", ["call"]),
        ("NOTIFY paid", ["write"]),
        ("SELECT transfer(1, 2)", ["call"]),
        ('SELECT * FROM bank."Transfer" (1, 2)', ["call"]),
        ("/* app:shop */\n\tinsert into t values (1)", ["change"]),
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


@pytest.mark.parametrize(
    ("sql", "wrote"),
    [
        ("UPDATE t SET a = lower(b) WHERE id IN (1, 2)", False),
        ('/* app */ DELETE FROM "t" WHERE (a = 1);', False),
        ('INSERT INTO "s"."t" ("a") VALUES (1) ON CONFLICT ("a") DO NOTHING RETURNING id', False),
        ("UPDATE t SET a = 1 WHERE audited(id)", True),
        ("UPDATE t SET a = 1; UPDATE u SET a = 1", True),
        ("UPDATE t SET a = 1; SELECT 1 WHERE false", True),
        ("WITH moved AS (DELETE FROM t RETURNING a) SELECT 1 WHERE false", True),
        ("TRUNCATE t", True),
    ],
)
def test_a_statement_whose_count_of_rows_is_zero(sql, wrote):
    assert bool(steps_of(sql, rows=0)) is wrote
    assert steps_of(sql, rows=1)


@pytest.mark.parametrize("name", ["s1_x2", '"s1_x2"', "`s1_x2`", "S1_X2"])
def test_a_savepoint_has_one_name_however_it_is_quoted(name):
    sql = f"SAVEPOINT {name}; ROLLBACK TO SAVEPOINT {name}; RELEASE {name}"
    kinds = ("savepoint", "rollback to", "release")
    assert steps_of(sql) == tuple(SqlStep(kind, "s1_x2") for kind in kinds)


@pytest.mark.parametrize(
    "sql", ["TRUNCATE t", " /* a */ -- b\n create table t (a int)", "START TRANSACTION", "begin"]
)
def test_only_mysql_commits_before_these(sql):
    refuse_commit(sql, "postgresql")
    with pytest.raises(ReceiptError, match="MySQL commits before"):
        refuse_commit(sql, "mysql")
