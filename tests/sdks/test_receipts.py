"""Receipts from Node, Go and Java on real databases: crashes, takeovers and shared replays."""

import json
import uuid

import pytest
import sqlalchemy

import semel
import semel.receipts
from sdks.conformance.driver import Driver, command_for
from tests.support.durability import note_durability
from tests.support.server import SemelServer
from tests.support.waiting import eventually

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1200)]

CLIENTS = [
    ("typescript", "postgres"),
    ("go", "postgres"),
    ("go", "mariadb"),
    ("java", "postgres"),
    ("java", "mariadb"),
]
every_client = pytest.mark.parametrize(("language", "shop"), CLIENTS, indirect=["shop"])
INSERT = "INSERT INTO payments VALUES ('{}')"
VALUE = {"id": 2**64 + 1, "payee": "Zoë 🔑"}


class Shop:
    """An application's database."""

    def __init__(self, url):
        self.url = url
        url = url.replace("postgresql:", "postgresql+psycopg:").replace("mysql:", "mysql+pymysql:")
        self.engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
        self.sql("CREATE TABLE payments (made_by varchar(20))")

    def sql(self, statement):
        with self.engine.begin() as connection:
            result = connection.exec_driver_sql(statement)
            return result.scalars().all() if result.returns_rows else None

    def rows(self):
        return self.sql("SELECT made_by FROM payments")


class Worker:
    """One language's client in a process of its own, on the key of one test."""

    def __init__(self, language, address, shop, key):
        self.driver = Driver(command_for(language))
        self._once = {"operation": "pay", "scope": "acct_1", "key": key, "receipt": shop.url}
        times = {"timeout_ms": 60_000, "record_timeout_ms": 60_000}
        self.send("open", env={"SEMEL_ADDRESS": address}, **times)

    def send(self, do, **fields):
        self.driver.send({"call": "a", "do": do, **fields})

    def receive(self):
        return self.driver.receive("a", 90)

    def ask(self, do, **fields):
        self.send(do, **fields)
        return self.receive()

    def start(self, **fields):
        self.send("once", **{**self._once, "payload": "100", "lease_ms": 1000, **fields})

    def once(self, **fields):
        self.start(**fields)
        return self.receive()

    def write(self, name):
        """Starts the work, and leaves its row uncommitted."""
        assert self.once()["event"] == "work"
        assert self.ask("sql", statement=INSERT.format(name))["event"] == "executed"

    def pay(self, name):
        self.write(name)
        assert self.ask("return", value=f'"{name}"').get("value") == f'"{name}"'


@pytest.fixture(scope="module")
def forgetful():
    """A second Semel, which knows nothing of what the first one stored."""
    with SemelServer() as server:
        yield server


@pytest.fixture
def shop(request):
    return Shop(request.getfixturevalue(request.param).create_database())


@pytest.fixture
def key():
    return uuid.uuid4().hex


@pytest.fixture
def worker(server, shop, key, request):
    def worker(language, address=server.address):
        started = Worker(language, address, shop, key)
        request.addfinalizer(started.driver.stop)
        return started

    return worker


@pytest.fixture
def record(server, closing, key):
    client = closing(semel.Client(server.address, timeout=60))
    return lambda: client.lookup(key, operation="pay", scope="acct_1")


@every_client
def test_killed_before_the_commit(language, shop, worker):
    first = worker(language)
    first.write("first")
    first.driver.stop()
    worker(language).pay("second")
    assert shop.rows() == ["second"]


@every_client
def test_killed_after_the_commit(language, shop, worker, server, make_proxy, record):
    proxy = make_proxy(server.address)
    first = worker(language, proxy.address)
    first.write("first")
    proxy.cut()
    # The receipt stands, so the caller has its result though Semel is away.
    assert first.ask("return", value='"first"').get("value") == '"first"'
    first.driver.stop()
    assert record().result is None
    assert worker(language).once().get("value") == '"first"'
    assert shop.rows() == ["first"]
    eventually(lambda: record().state is semel.State.COMPLETED)


@every_client
def test_paused_past_a_takeover(language, shop, worker):
    first = worker(language)
    first.write("first")
    first.driver.freeze()
    worker(language).pay("second")
    first.send("return", value='"first"')
    first.driver.thaw()
    assert first.receive().get("value") == '"second"'
    assert shop.rows() == ["second"]


@every_client
def test_two_owners_at_once_commit_one_row(language, shop, worker, forgetful):
    first, second = worker(language), worker(language, forgetful.address)
    first.write("first")
    second.pay("second")
    assert first.ask("return", value='"first"').get("value") == '"second"'
    assert shop.rows() == ["second"]


@every_client
@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK"])
def test_work_that_ends_its_own_transaction_never_runs_twice(
    language, shop, worker, record, forgetful, ending
):
    first = worker(language)
    first.write("first")
    first.ask("sql", statement=ending)
    if ending == "COMMIT":
        event = first.ask("raise", kind="retryable")
    else:
        first.ask("sql", statement=INSERT.format("first"))
        event = first.ask("return", value="1")
    assert event["error"] == "ReceiptError"
    assert record().held
    for retry in (first, worker(language, forgetful.address)):
        assert retry.once().get("error") == "OutcomeUnknownError"
    # After a ROLLBACK, JDBC begins another transaction, so the second row can still be undone.
    assert shop.rows() == ([] if (language, ending) == ("java", "ROLLBACK") else ["first"])


@every_client
def test_a_statement_that_fails_leaves_nothing_and_is_run_again(language, shop, worker):
    first = worker(language)
    first.write("first")
    assert first.ask("sql", statement="SELECT * FROM missing")["event"] == "raised"
    first.pay("second")
    assert shop.rows() == ["second"]
    assert len(shop.sql("SELECT id FROM semel_receipts")) == 1


@pytest.mark.parametrize("shop", ["postgres"], indirect=True)
@pytest.mark.parametrize("language", ["typescript", "go", "java"])
def test_a_connection_that_breaks_leaves_nothing_and_is_run_again(language, shop, worker):
    first = worker(language)
    first.write("first")
    assert shop.sql(
        """SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity
        WHERE datname = current_database() AND state = 'idle in transaction'"""
    ) == [True]
    assert first.ask("return", value="1")["event"] == "raised"
    first.pay("second")
    assert shop.rows() == ["second"]


@pytest.mark.parametrize("shop", ["postgres"], indirect=True)
@pytest.mark.parametrize("language", ["typescript", "go", "java"])
def test_a_receipt_commits_durably_where_the_session_would_not(language, shop, worker, postgres):
    with shop.engine.connect() as connection:
        semel.receipts.create_table(connection)
    note_durability(postgres, shop.url)
    worker(language).pay("first")
    assert shop.sql("SELECT * FROM durability") == ["on"]


@every_client
def test_the_table_is_pythons(language, shop, worker):
    def table():
        inspector = sqlalchemy.inspect(shop.engine)
        parts = (inspector.get_columns, inspector.get_indexes, inspector.get_pk_constraint)
        return repr([part("semel_receipts") for part in parts])

    worker(language).pay("first")
    made = table()
    shop.sql("DROP TABLE semel_receipts")
    with shop.engine.connect() as connection:
        semel.receipts.create_table(connection)
    assert table() == made


class CardDeclined(Exception):
    pass


@pytest.mark.parametrize("declined", [False, True], ids=["a result", "a final error"])
@pytest.mark.parametrize(
    ("first", "shop"),
    [("python", "postgres"), ("python", "mariadb"), *CLIENTS],
    indirect=["shop"],
)
def test_a_receipt_replays_in_every_language(
    first, shop, declined, worker, server, key, make_server, closing
):
    """Each reader asks a Semel that has never seen the key, so only the receipt answers."""

    def in_python(address, work):
        @closing(semel.Client(address, timeout=60)).idempotent(
            "pay",
            key=lambda: key,
            scope="acct_1",
            payload=lambda: 100,
            receipt="connection",
            final_on=CardDeclined,
        )
        def pay(connection) -> dict:
            return work(connection)

        with shop.engine.connect() as connection:
            semel.receipts.create_table(connection)
            try:
                return pay(connection)
            except CardDeclined as error:
                return str(error)
            except semel.StoredError as error:
                return error.message

    def charge(connection):
        connection.exec_driver_sql(INSERT.format("first"))
        if declined:
            raise CardDeclined("no funds")
        return VALUE

    if first == "python":
        in_python(server.address, charge)
    else:
        writer = worker(first)
        writer.write("first")
        final = {"kind": "final", "message": "no funds", "data": "{}"}
        writer.ask("raise" if declined else "return", value=json.dumps(VALUE), **final)

    expected = "no funds" if declined else VALUE
    readers = [name for name, kind in CLIENTS if (kind == "mariadb") == ("mysql" in shop.url)]
    for language in {"python", *readers} - {first}:
        address = make_server().address
        if language == "python":
            assert in_python(address, lambda _: pytest.fail("it ran again")) == expected
            continue
        reader = worker(language, address)
        assert reader.once(payload="101").get("error") == "MismatchError"
        event = reader.once()
        assert (event["message"] if declined else json.loads(event["value"])) == expected
    assert shop.rows() == ([] if declined else ["first"])
