"""The Java page's programs and a Spring Boot application, built outside the checkout."""

import itertools
import os
import re
import shutil
import uuid
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import pymysql
import pytest

import semel
from sdks.builds import SDKS, make
from sdks.conformance.driver import Driver
from tests.support.daemon import run
from tests.support.programs import program
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1200)]

PAGE = (SDKS / "java/README.md").read_text()
QUICK = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
JPA = "org.springframework.boot.autoconfigure.orm.jpa.HibernateJpaAutoConfiguration"
HELD = "OutcomeUnknownException"
AMOUNTS = itertools.count(1)
either_way = pytest.mark.parametrize("receipt", [True, False], ids=["receipt", "no receipt"])


@pytest.fixture(scope="module")
def java(tmp_path_factory):
    """The command that runs a class of the application, which has the installed jars."""
    make("install-java")
    project = tmp_path_factory.mktemp("shop")
    sources = shutil.copytree(Path(__file__).with_name("spring"), project / "src/main/java")
    for snippet in re.findall(r"```java\n(.*?)```", PAGE, re.S):
        (sources / f"{re.search(r'public class (.+?) ', snippet)[1]}.java").write_text(snippet)
    _, starter = re.findall(r"```xml\n(.*?)```", PAGE, re.S)
    pom = re.sub("<!--.*?-->", starter, (sources / "pom.xml").read_text())
    (project / "pom.xml").write_text(pom)
    goals = ["compile", "dependency:build-classpath", "-Dmdep.outputFile=classpath"]
    env = os.environ | {"MAVEN_OPTS": " ".join([*QUICK, os.environ.get("MAVEN_OPTS", "")])}
    run(program("mvn"), "-B", "-q", *goals, cwd=project, env=env, timeout=900)
    classes = [str(project / "target/classes"), (project / "classpath").read_text()]
    return [program("java"), *QUICK, "-cp", os.pathsep.join(classes)]


class Shop:
    """The running application. Each test has a key and an amount of its own."""

    def __init__(self, java, database, sql, address, with_jpa):
        self.sql, self.with_jpa = sql, with_jpa
        url = urlsplit(database)
        settings = {
            "semel.address": address,
            "semel.timeout": "60s",
            "spring.datasource.url": f"jdbc:{url.scheme}://{url.hostname}:{url.port}{url.path}",
            "spring.datasource.username": url.username,
            # A call must never need two connections at once.
            "spring.datasource.hikari.maximum-pool-size": 1,
            "logging.level.root": "warn",
        }
        if not with_jpa:
            settings["spring.autoconfigure.exclude"] = JPA
            settings["spring.data.jpa.repositories.enabled"] = "false"
        flags = [f"--{name}={value}" for name, value in settings.items()]
        self.driver = Driver([*java, "shop.Shop", *flags])

    def ask(self, do, **fields):
        self.send(do, **fields)
        return self.answer()

    def send(self, do, **fields):
        self.driver.send({"do": do, "key": self.key, "cents": self.cents, **fields})

    def answer(self):
        event = self.driver.receive("a", 300)
        self.detail = event["detail"]
        return event["answer"]

    def rows(self, cents=None):
        return len(self.sql(f"SELECT id FROM payments WHERE amount = {cents or self.cents}"))


@pytest.fixture(scope="module")
def proxy(server):
    with Proxy(server.address) as proxy:
        yield proxy


@pytest.fixture(scope="module", params=["JDBC", "JPA"])
def application(java, postgres, proxy, request):
    url = postgres.create_database()
    sql = partial(postgres.sql, url=url)
    sql("CREATE TABLE payments (id bigserial, amount bigint)")
    sql("CREATE TABLE checked_at_commit (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    application = Shop(java, url, sql, proxy.address, with_jpa=request.param == "JPA")
    yield application
    application.driver.stop()


@pytest.fixture
def shop(application):
    application.key, application.cents = uuid.uuid4().hex, next(AMOUNTS)
    return application


def test_the_first_program_runs_once(java, server):
    env = os.environ | {"SEMEL_ADDRESS": server.address}
    first, retry = (run(*java, "First", env=env, timeout=300).splitlines() for _ in range(2))
    assert first[0].startswith("charging")
    assert first[1:] == retry == ["ch_1"]


def test_a_transactional_method_runs_once_for_each_account(shop):
    first = shop.ask("pay", account="acct_1")
    assert shop.ask("pay", account="acct_1") == first
    assert shop.ask("pay", account="acct_1", cents=-1) == "MismatchException"
    assert shop.ask("pay", account="") == "IllegalArgumentException"
    assert shop.rows() == 1
    assert shop.ask("pay", account="acct_2") == first + 1


def test_a_listener_handles_a_message_once_though_its_first_delivery_fails(shop):
    last = next(AMOUNTS)
    shop.sql(f"ALTER TABLE payments ADD CONSTRAINT refuse CHECK (amount <> {shop.cents})")
    sequence = "SELECT pg_sequence_last_value('payments_id_seq')"
    before = shop.sql(sequence)
    for _ in range(3):
        shop.ask("publish")
    eventually(lambda: shop.sql(sequence) != before)
    shop.sql("ALTER TABLE payments DROP CONSTRAINT refuse")
    shop.ask("publish", key=f"after {shop.key}", cents=last)
    eventually(lambda: shop.rows(last), 120)
    assert shop.rows() == 1


@either_way
@pytest.mark.parametrize("trouble", ["", "caller commits", "caller repeats"])
def test_a_commit_replays(shop, receipt, trouble):
    assert shop.ask("order", receipt=receipt, trouble=trouble) == 1
    assert shop.ask("order", receipt=receipt) == 1
    assert shop.rows() == 1


@either_way
@pytest.mark.parametrize(
    "trouble",
    [
        "rollback only",
        "unchecked error",
        "swallowed SQL error",
        "failed commit",
        "caller rolls back",
        "caller swallows an SQL error",
    ],
)
def test_a_rollback_is_never_replayed_as_a_success(shop, receipt, trouble):
    shop.ask("order", receipt=receipt, trouble=trouble)
    assert shop.rows() == 0
    # An order answers with its attempt's number.
    assert (shop.ask("order", receipt=receipt), shop.rows()) == ((2, 1) if receipt else (HELD, 0))


@either_way
def test_nor_is_a_return_to_a_savepoint(shop, receipt):
    first = shop.ask("order", receipt=receipt, trouble="caller returns to a savepoint")
    if shop.with_jpa:  # It has no savepoints.
        assert first == "NestedTransactionNotSupportedException"
    else:
        assert (first, shop.rows()) == (1, 0)
        assert shop.ask("order", receipt=receipt) == (2 if receipt else HELD)


@pytest.fixture(scope="module")
def on_mariadb(java, mariadb, server):
    url = mariadb.create_database().replace("mysql:", "mariadb:")
    place = {"host": urlsplit(url).hostname, "port": mariadb.port, "database": url.split("/")[-1]}
    with pymysql.connect(**place, user="root", autocommit=True) as db:

        def sql(statement):
            with db.cursor() as cursor:
                cursor.execute(statement)
                return cursor.fetchall()

        sql("CREATE TABLE payments (id serial, amount bigint)")
        sql("CREATE TABLE stock (n int)")
        shop = Shop(java, url, sql, server.address, with_jpa=False)
        yield shop
        shop.driver.stop()


@either_way
def test_nor_is_a_deadlock_that_the_method_swallows(on_mariadb, mariadb, receipt):
    shop = on_mariadb
    shop.key, shop.cents = uuid.uuid4().hex, next(AMOUNTS)
    shop.sql("BEGIN")
    # InnoDB ends a deadlock by rolling back the transaction that has written less.
    shop.sql("INSERT INTO stock SELECT seq FROM seq_1_to_1000")
    shop.send("order", receipt=receipt, trouble="swallowed deadlock")
    waiting = "SELECT 1 FROM information_schema.processlist WHERE info LIKE 'SELECT * FROM stock%'"
    eventually(lambda: mariadb.sql(waiting), 300)
    shop.sql("SELECT * FROM payments FOR UPDATE")
    shop.sql("ROLLBACK")
    shop.answer()
    assert (shop.rows(), shop.ask("order", receipt=receipt), shop.rows()) == (0, HELD, 0)

    shop.key = uuid.uuid4().hex
    assert [shop.ask("order", receipt=receipt) for _ in range(2)] == [1, 1]
    assert shop.rows() == 1


@either_way
def test_a_checked_error_commits_so_its_key_is_held(shop, receipt, server, closing):
    assert shop.ask("order", receipt=receipt, trouble="checked error") == "UncheckedIOException"
    record = closing(semel.Client(server.address)).lookup(shop.key, operation="order", scope="")
    assert record.held
    assert dict(record.labels) == ({} if receipt else {"cents": str(shop.cents)})
    assert shop.ask("order", receipt=receipt) == HELD
    assert shop.rows() == 1


@either_way
def test_a_final_error_replays_as_its_own_class(shop, receipt):
    for trouble in ("declined", ""):
        assert shop.ask("order", receipt=receipt, trouble=trouble) == "Declined"
        assert (shop.detail, shop.rows()) == ("no funds", 0)


@either_way
def test_a_call_that_validation_refuses_leaves_the_key_free(shop, receipt):
    assert shop.ask("order", receipt=receipt, cents=0) == "ConstraintViolationException"
    shop.ask("order", receipt=receipt)
    assert shop.rows() == 1


@pytest.mark.parametrize(
    ("bean", "complaint"),
    [
        ("NoTransaction", "needs @Transactional"),
        ("NoPolicy", "onUnknown"),
        ("Misspelt", "no parameter named cnts"),
        ("Private", "private"),
        ("Unfinished", "not finished"),
        ("Envelope", "give a payload"),
        ("CallsItself", "start calls its own @Idempotent method run"),
        ("RefersToItself", "start calls its own @Idempotent method run"),
    ],
)
def test_a_mistake_in_the_annotation_stops_the_bean(shop, bean, complaint):
    assert shop.ask("create", bean=bean) == "BeanCreationException"
    assert complaint in shop.detail


def test_a_bean_may_call_itself_through_its_proxy(shop):
    assert shop.ask("create", bean="CallsItsProxy") == "created"


def test_once_is_refused_inside_a_transaction_that_can_write(shop):
    assert shop.ask("once") == "InvalidArgumentException"
    assert "use @Idempotent" in shop.detail
    assert shop.ask("once", readOnly=True) == 1


def test_health_follows_semel(shop, proxy):
    eventually(lambda: shop.ask("health") == "UP")
    proxy.cut()
    try:
        assert shop.ask("health") == "DOWN"
    finally:
        proxy.heal()
    eventually(lambda: shop.ask("health") == "UP")
