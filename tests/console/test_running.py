"""Starting a console, and what it says when the server or its store is in trouble."""

import ssl
import subprocess
from contextlib import suppress

import grpc
import pytest
from typer.testing import CliRunner

from semel._transport.endpoint import Endpoint
from semel_server import cli
from semel_server.config.load import load_as
from semel_server.console.server import WebConsole
from semel_server.console.sessions import Sessions
from semel_server.console.settings import ConsoleSettings, ConsoleTimings
from semel_server.core.errors import ConfigError
from semel_server.service.access import token_digest
from tests.console.helpers import CONFIG, TOKENS, ConsoleProcess, Visitor
from tests.ops.helpers import Api, bearer
from tests.support.losses import SqliteBackup
from tests.support.server import SemelServer
from tests.support.waiting import eventually

pytestmark = pytest.mark.fast

TLS = {"listen_cert": "a.crt", "listen_key": "a.key"}


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ({"listen": "0.0.0.0:8090", "hosts": "a.example"}, "needs TLS"),
        ({"listen": ":8090", **TLS}, "hosts: name the console"),
        ({"listen_cert": "a.crt"}, "set together"),
        ({"hosts": "https://a.example"}, "hosts.0: must be whole names"),
        ({"hosts": "*"}, "hosts.0: must be whole names"),
    ],
)
def test_unsafe_or_wrong_settings_are_refused(flags, why):
    with pytest.raises(ConfigError, match=why):
        load_as(ConsoleSettings, flags, {})


@pytest.mark.parametrize(
    ("flags", "needed"),
    [
        ({}, False),
        ({"hosts": "a.example"}, True),
        ({"listen": ":8090", "hosts": "a.example", **TLS}, True),
        ({"listen": ":8090", "hosts": "a.example", "insecure": True}, False),
    ],
)
def test_a_console_that_others_can_reach_needs_callers(flags, needed):
    assert load_as(ConsoleSettings, flags, {}).needs_callers is needed


def test_hosts_are_taken_as_people_write_them():
    variables = {"SEMEL_HOSTS": "A.example:8443, b.example.", "SEMEL_TLS_CERT": "for the server"}
    assert load_as(ConsoleSettings, {}, variables).hosts == ["a.example", "b.example"]


def test_a_session_ends_with_its_lifetime():
    for lifetime, token in ((3600, "secret"), (0, None)):
        sessions = Sessions(lifetime)
        assert sessions.find(sessions.sign_in("secret").id).token == token


async def test_a_server_with_no_callers_is_never_shown_to_others(closing):
    server = closing(SemelServer())
    settings = ConsoleSettings(listen="127.0.0.1:0", address=server.address, hosts=["a.example"])
    with pytest.raises(ConfigError, match=r"no \[callers\]"):
        async with WebConsole(settings, ConsoleTimings(greeting=60)):
            pass

    server.kill()
    visitor = closing(Visitor(closing(ConsoleProcess(server.address, "--hosts", "a.example")).url))
    server.start()
    eventually(lambda: "The server asks for no tokens" in visitor.get("/held").text)


def test_tls_gives_a_cookie_that_only_tls_carries(server, certificates, closing):
    pair = certificates.server
    flags = ("--listen-cert", pair.cert, "--listen-key", pair.key, "--hosts", "a.example")
    console = closing(ConsoleProcess(server.address, *flags))
    trust = ssl.create_default_context(cafile=certificates.ca)
    visitor = closing(Visitor(f"https://{console.address}", verify=trust))
    assert "admin-team" in visitor.sign_in("admin").text
    cookie = visitor.responses[0].headers["set-cookie"]
    assert cookie.startswith("__Host-") and "Secure" in cookie
    assert visitor.http.get("/sign-in", headers={"Host": "a.example"}).status_code == 200
    assert visitor.http.get("/healthz", headers={"Host": "10.0.0.7"}).text == "ok\n"
    assert console.stop() == 0


def test_pages_say_that_the_server_is_down_and_recover_with_it(closing):
    server = closing(SemelServer(config=CONFIG))
    console = closing(ConsoleProcess(server.address))
    api = Api(closing(Endpoint(server.address).open()), "payments", bearer(TOKENS["admin"]))
    api.hold("key")
    admin, support, stranger = (closing(Visitor(console.url)) for _ in range(3))
    admin.sign_in("admin")
    support.sign_in("support")
    form = admin.follow(admin.record("key"), "Resolve")
    review = admin.send(form, "/resolve", finding="not-run", reason="checked", step="review")

    server.kill()
    pages = [admin.get(path, q="key") for path in ("/", "/held", "/search", "/erase")]
    pages += [admin.record("key"), stranger.get("/"), stranger.sign_in("admin")]
    pages.append(admin.send(review, "/resolve", step="apply"))
    for page in pages:
        assert page.status == 503 and "Semel is not answering" in page.text
    assert "Nothing was changed" in pages[-1].text

    server.config = CONFIG.replace(token_digest(TOKENS["support"]), token_digest("another"))
    server.start()
    eventually(lambda: admin.record("key").status == 200)
    assert "Resolved." in admin.send(review, "/resolve", step="apply").text
    assert "no longer accepts your token" in support.get("/").text


def test_a_store_that_lost_writes_is_the_first_thing_on_a_page(closing):
    server = closing(SemelServer())
    visitor = closing(Visitor(closing(ConsoleProcess(server.address)).url))
    Api(closing(Endpoint(server.address).open())).finish("key")
    assert "No sign-in needed" in visitor.get("/").text
    for file in server.directory.glob("semel.db*"):
        file.unlink()
    eventually(lambda: "The store main has lost writes" in visitor.get("/").text)
    text = visitor.get("/held").text
    assert text.index("semel recover") < text.index("Nobody knows")
    assert "New keys are refused" in text


def test_a_key_that_a_restore_lost_is_never_said_to_have_run_once(closing, tmp_path):
    store = SqliteBackup(tmp_path / "semel.db")
    server = closing(SemelServer(store.url))
    visitor = closing(Visitor(closing(ConsoleProcess(server.address)).url))
    api = Api(closing(Endpoint(server.address).open()))
    go_back = store.save()
    api.finish("lost")
    go_back()
    eventually(lambda: "has lost writes" in visitor.get("/").text)

    def pages_warn():
        pages = [visitor.get("/search", q="lost"), visitor.get("/record", key="lost")]
        lookup = CliRunner().invoke(cli.app, ["lookup", "`lost`", "--address", server.address])
        texts = [lookup.output, *(page.text for page in pages)]
        return all("among the lost writes" in text for text in texts)

    eventually(pages_warn)
    accept = ["recover", "--store", store.url, "--accept-loss", "--reason", "restored"]
    subprocess.run([*server.launcher, *accept], check=True, capture_output=True)
    eventually(lambda: "has lost writes" not in visitor.get("/").text)
    assert pages_warn()

    def used_again():
        with suppress(grpc.RpcError):
            return api.finish("lost")

    eventually(used_again)
    assert pages_warn() and "Completed" in visitor.get("/record", key="lost").text
