"""Pays as the how-to on receipts prints it: `python -m tests.client.receipt_howto`.

Its arguments are the library, Semel's address, the database's URL, the order, and its fate.
"""

import os
import signal
import sys

import django.db
import sqlalchemy
from django.conf import settings
from django.db import migrations, models
from sqlalchemy.orm import Session

import semel
from tests.client.ledgers import alchemy_url, django_connection
from tests.support import payments
from tests.support.snippets import run_snippet


def with_sqlalchemy(url, after_commit, **names):
    engine = sqlalchemy.create_engine(alchemy_url(url))
    page = run_snippet(
        "receipts", 0, Session=Session, engine=engine, Payment=payments.Payment, **names
    )
    db = Session(engine)
    sqlalchemy.event.listen(
        db, "after_transaction_end", lambda _, ended: ended.parent or after_commit()
    )
    return lambda order: page["pay"](db, order, 1000)


def with_django(url, after_commit, **names):
    settings.configure()
    django.setup()
    connection = django.db.connections["default"] = django_connection(url, "default")

    class Payment(models.Model):
        cents = models.IntegerField()

        class Meta:
            app_label = "shop"
            db_table = "payments"

    page = run_snippet(
        "receipts", 1, django=django, migrations=migrations, Payment=Payment, **names
    )
    if "semel_receipts" not in connection.introspection.table_names():
        with connection.schema_editor() as editor:
            page["operations"][0].database_forwards("shop", editor, None, None)
    models.signals.post_save.connect(lambda **_: connection.on_commit(after_commit), weak=False)
    return lambda order: page["pay"](order, 1000)


def main(library, address, url, order, fate):
    def after_commit():
        if fate == "killed":
            os.kill(os.getpid(), signal.SIGKILL)

    with semel.Client(address, timeout=60) as client:
        set_up = {"sqlalchemy": with_sqlalchemy, "django": with_django}[library]
        print(set_up(url, after_commit, semel=semel, client=client)(order))


if __name__ == "__main__":
    main(*sys.argv[1:])
