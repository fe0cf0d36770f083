"""URLs as people write them. No error may show any part of a password."""

import random
import traceback
from urllib.parse import quote

import pytest

from semel_server.core.errors import ConfigError
from semel_server.core.timings import Timings
from semel_server.stores import store_for
from semel_server.stores.postgres.connect import _settings_by_host
from semel_server.stores.redis.url import parse
from tests.support.ports import free_port

TYPED = ["p@ss", "a/b+c=", "a:b", "a#b", "a?b", "100%", "a b", "it's\\", "[x]", "pä✓", "a&b=c", "@"]


@pytest.mark.parametrize("password", TYPED)
@pytest.mark.parametrize("encode", [str, lambda text: quote(text, safe="")], ids=["raw", "encoded"])
def test_a_login_works_as_typed_or_encoded(password, encode):
    login = f"{encode('me@server')}:{encode(password)}"
    (settings,) = _settings_by_host(
        f"postgresql://{login}@db.test:6432/semel?sslmode=require", Timings()
    )
    wanted = {"user": "me@server", "password": password, "host": "db.test", "port": "6432"}
    assert settings.items() >= {**wanted, "dbname": "semel", "sslmode": "require"}.items()

    location = parse(f"redis://{login}@cache.test/2", "redis")
    assert location.addresses == [("cache.test", 6379)]
    assert location.options == {"username": "me@server", "password": password, "db": 2}


@pytest.mark.parametrize(
    ("url", "hosts"),
    [
        ("postgres://a,b:2,[::1]:3/d", [("a", ""), ("b", "2"), ("::1", "3")]),
        ("postgresql://a:1, b:2/d", [("a", "1"), ("b", "2")]),
        ("postgresql:///d?host=a,b&port=7", [("a", "7"), ("b", "7")]),
        ("postgresql://%2Frun%2Fpg/d", [("/run/pg", None)]),
        ("postgresql://u:p@/d?host=/run/x:y:z", [("/run/x:y:z", None)]),
        ("postgresql://a?user=me@server&password=p@ss", [("a", None)]),
        ("postgresql://a/d?options=-c%20search_path%3Dsemel", [("a", None)]),
        ("postgresql://", [(None, None)]),
    ],
)
def test_postgres_hosts(url, hosts):
    assert [(s.get("host"), s.get("port")) for s in _settings_by_host(url, Timings())] == hosts


def test_redis_topologies():
    url = "redis+sentinel://:data@a,[::1]:2/my%20master/4?sentinel_password=w+t@h"
    location = parse(url, "redis")
    assert location.addresses == [("a", 26379), ("::1", 2)]
    assert (location.master_name, location.options["db"]) == ("my master", 4)
    assert location.options["password"] == "data"
    assert location.sentinel_options == {"username": None, "password": "w+t@h"}
    assert parse("rediss+cluster://a:1,b/", "redis").addresses == [("a", 1), ("b", 6379)]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("localhost:6379", "must start with"),
        ("redis://", "must have the form"),
        ("redis://:hunter2", "must have the form"),
        ("redis://a:99999", "must have the form"),
        ("redis://a,b", "must have the form"),
        ("redis://a/hunter2", "must have the form"),
        ("redis+sentinel://a", "MASTER_NAME"),
        ("redis+cluster://a/1", "must have the form"),
        ("redis://a?hunter2=1", "takes none"),
        ("redis://a?ssl_ca_certs=ca.pem", "does not take"),
        ("rediss://a?ssl_ca_certs=missing.pem", "cannot load ssl_ca_certs: No such file"),
        ("rediss://a?ssl_keyfile=missing.pem", "cannot load ssl_certfile"),
        ("rediss://a?ssl_check_hostname=hunter2", "true or false"),
    ],
)
def test_a_bad_redis_url_is_one_line(url, cause):
    with pytest.raises(ConfigError, match=rf"\Aredis: .*{cause}.*\Z") as raised:
        parse(url, "redis")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:hunter2/db",
        "postgresql://user:hunter2@host/db@name",
        "postgresql://host:5432/db@name",
        "postgresql://user:%ffhunter2@host/db",
        "postgresql://user:%00hunter2@host/db",
        "postgresql://host/db?password=a&hunter2",
        "postgresql://host/db?host=a,b&port=1,2,3",
        "host=db password=hunter2",
        "mysql://user:hunter2@host/db",
    ],
)
def test_a_bad_store_url_is_one_line(url):
    with pytest.raises(ConfigError, match=r"\Astore: .*\Z") as raised:
        store_for(url, Timings())
    assert "hunter2" not in "".join(traceback.format_exception(raised.value, limit=0))


@pytest.mark.parametrize("scheme", ["postgresql", "redis"])
async def test_no_password_reaches_an_error(scheme):
    draw = random.Random(1)
    nobody = f"127.0.0.1:{free_port()}"
    # Every separator but "=": a password that holds "?name=" is refused, as the next lines show.
    passwords = [
        "zq".join(["", *draw.choices("@/:?#%&,[]'\"\\ \n+é", k=draw.randint(1, 4)), ""])
        for _ in range(300)
    ]
    for password in [*passwords, "zq?zq=zq", "zq@zq?zq=zq", "zq/zq?zq=zq"]:
        with pytest.raises(ConfigError, match=r"\Astore: .*\Z") as raised:
            await store_for(f"{scheme}://user:{password}@{nobody}/0", Timings()).open()
        assert "zq" not in "".join(traceback.format_exception(raised.value, limit=0)), password
