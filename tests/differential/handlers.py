"""Seeded handlers, and how each database library runs one."""

import random
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import psycopg
import sqlalchemy
from django import db as django_db
from django.db import models, transaction
from sqlalchemy import orm

TABLE = """CREATE TABLE entries (id serial PRIMARY KEY, request text, step int);
    CREATE INDEX ON entries (request); INSERT INTO entries (id) VALUES (0)"""
_DUPLICATE = "INSERT INTO entries (id) VALUES (0)"
_ANYWHERE = {"write": 5, "save": 4, "no rows": 3, "read": 2, "raise": 0.5}
_SWALLOWED = {"swallow": 0.7, "swallow a save": 0.7}
_OUTERMOST = {"commit": 4, "rollback": 1.5, "catch and roll back": 1}
_BLOCK_ENDS = ["keep", "keep", "keep", "ask to undo", "raise", "fail"]
_STATUSES = [200, 201, 201, 201, 201, 201, 402, 403, 429, 500]


class Crash(Exception):
    """The handler's own bug."""


class _Caught(Exception):
    """Leaves a block, and is caught just outside."""


@dataclass(frozen=True)
class Handler:
    steps: tuple
    """Each is a name, or a savepoint's block as (how it ends, its steps)."""
    status: int

    @classmethod
    def of(cls, seed):
        dice = random.Random(seed)

        def steps(depth):
            odds = _ANYWHERE | _SWALLOWED | ({} if depth else _OUTERMOST)
            odds |= {"block": 4} if depth < 2 else {}
            names = dice.choices(list(odds), list(odds.values()), k=dice.randint(1, 6 - 2 * depth))
            return tuple(
                (dice.choice(_BLOCK_ENDS), steps(depth + 1)) if name == "block" else name
                for name in names
            )

        return cls(steps(0), dice.choice(_STATUSES))

    @property
    def clean(self):
        """It goes on from no database error without rolling back."""
        return "swallow" not in str(self.steps)

    def in_one_transaction(self):
        """A function with a receipt may not end its transaction."""
        return replace(self, steps=tuple(step for step in self.steps if step not in _OUTERMOST))


class Run:
    """One run of a handler. It keeps its own account of the rows that it takes to be written."""

    errors = (psycopg.IntegrityError, sqlalchemy.exc.IntegrityError, django_db.IntegrityError)

    def __init__(self, handler, request):
        self.handler, self.request = handler, request
        self.committed, self.uncommitted, self.has_committed = [], [], False
        self._count = 0

    def __call__(self, db):
        self.db = db
        self._run(self.handler.steps)
        return self.handler.status

    def _run(self, steps):
        for step in steps:
            if isinstance(step, tuple):
                self._block(*step)
            elif step in ("write", "save"):
                self._count += 1
                if step == "save":
                    self.save(request=self.request, step=self._count)
                else:
                    self.execute(
                        f"INSERT INTO entries VALUES (DEFAULT, '{self.request}', {self._count})"
                    )
                self.uncommitted.append(self._count)
            elif step == "no rows":
                self.execute("UPDATE entries SET step = 0 WHERE id = -1")
            elif step == "read":
                self.execute("SELECT count(*) FROM entries WHERE id IN (0, 1)")
            elif step == "swallow":
                with suppress(*self.errors):
                    self.execute(_DUPLICATE)
            elif step == "swallow a save":
                with suppress(*self.errors):
                    self.save_duplicate()
            elif step == "catch and roll back":
                self.catch_and_roll_back()
            elif step == "raise":
                raise Crash
            else:
                getattr(self, step)()

    def _block(self, end, steps):
        before = list(self.uncommitted)
        with suppress(_Caught, *self.errors), self.block() as block:
            self._run(steps)
            if end == "keep":
                return
            if end == "raise":
                raise _Caught
            self.save_duplicate() if end == "fail" else self.ask_to_undo(block)
        self.uncommitted = before

    def commit(self):
        self.db.commit()
        self.committed += self.uncommitted
        self.uncommitted, self.has_committed = [], True

    def rollback(self):
        self.db.rollback()
        self.uncommitted = []

    def catch_and_roll_back(self):
        try:
            self.save_duplicate()
        except self.errors:
            self.rollback()


class OnPsycopg(Run):
    def execute(self, sql):
        self.db.execute(sql)

    def save(self, request, step):
        rows = [(request, step)]
        self.db.cursor().executemany("INSERT INTO entries VALUES (DEFAULT, %s, %s)", rows)

    def save_duplicate(self):
        self.execute(_DUPLICATE)

    def block(self):
        self.execute("SELECT 1")  # So that the block is a savepoint, and commits nothing.
        return self.db.transaction()

    def ask_to_undo(self, block):
        raise psycopg.Rollback(block)


class _Base(orm.DeclarativeBase): ...


class _Entry(_Base):
    __tablename__ = "entries"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    request: orm.Mapped[str | None]
    step: orm.Mapped[int | None]


class OnSQLAlchemy(Run):
    def execute(self, sql):
        self.db.execute(sqlalchemy.text(sql))

    def save(self, **values):
        self.db.add(_Entry(**values))

    def save_duplicate(self):
        self.db.flush()
        self.save(id=0)
        self.db.flush()

    def block(self):
        return self.db.begin_nested()

    def ask_to_undo(self, block):
        block.rollback()


class Entry(models.Model):
    request = models.TextField(null=True)
    step = models.IntegerField(null=True)

    class Meta:
        app_label = "differential"
        db_table = "entries"


class OnDjango(Run):
    """Django commits and rolls back only as a block ends."""

    receipts_block = None
    """Stands for a receipt's transaction, which the view's first outermost block commits."""

    def execute(self, sql):
        with self.db.cursor() as cursor:
            cursor.execute(sql)

    def save(self, **values):
        Entry.objects.create(**values)

    def save_duplicate(self):
        self.save(id=0)

    @contextmanager
    def block(self):
        with transaction.atomic():
            yield
            kept = not self.db.needs_rollback
        if kept and self.receipts_block is not None and len(self.db.atomic_blocks) == 1:
            self.receipts_block.close()

    def ask_to_undo(self, block):
        transaction.set_rollback(True)

    def commit(self):
        self._block("keep", ["save"])

    def rollback(self):
        self._block("ask to undo", ["save"])

    def catch_and_roll_back(self):
        self._block("fail", ["save"])
