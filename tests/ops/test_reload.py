"""A running server takes on changed callers and namespaces."""

import re
import signal

import pytest

import semel
from semel_server.service.access import token_digest
from tests.ops.helpers import metric
from tests.support.patient import launcher
from tests.support.waiting import eventually

pytestmark = pytest.mark.fast


def caller(name):
    digest = token_digest(f"{name}-token")
    return f'[callers.{name}]\ntoken_sha256 = "{digest}"\nnamespaces = "*"\nrole = "write"\n'


class Deployment:
    def __init__(self, server, closing):
        self.server = server
        self.file = server.directory / "semel.toml"
        self._closing = closing

    def client(self, name, namespace=None):
        client = semel.Client(self.server.address, token=f"{name}-token", namespace=namespace)
        return self._closing(client)

    def change(self, text, event="settings_reloaded", *, hang_up=True):
        before = len(self.server.events(event))
        draft = self.file.with_suffix(".new")
        draft.write_text(text)
        draft.replace(self.file)
        if hang_up:
            self.server.send_signal(signal.SIGHUP)
        return eventually(lambda: self.server.events(event)[before:])[0]


@pytest.fixture
def deploy(make_server, closing):
    def deploy(config, poll=3600):
        return Deployment(
            make_server(config=config, launcher=launcher(settings_poll=poll)), closing
        )

    return deploy


@pytest.mark.parametrize("hang_up", [True, False], ids=["SIGHUP", "the file changes"])
def test_callers_and_namespaces_change_and_a_revoked_token_loses_its_stream(deploy, hang_up):
    site = deploy(caller("old"), poll=3600 if hang_up else 0.05)
    old = site.client("old")
    grant = old.claim("running", scope="", fingerprint="f")

    line = site.change(caller("new") + '[namespaces.orders]\nlease = "7s"\n', hang_up=hang_up)

    assert (line["namespaces"], line["needs_restart"]) == (["default", "orders"], [])
    with pytest.raises(semel.AuthError):
        old.lookup("running")
    site.client("new").complete("running", grant.token)
    assert site.client("new", "orders").claim("k", scope="", fingerprint="f").lease == 7
    assert 'namespace="orders"' in site.server.get("/metrics")[1]

    site.change(caller("new"))
    with pytest.raises(semel.UnknownNamespaceError):
        site.client("new", "orders").lookup("k")


def test_a_bad_file_keeps_the_last_good_one_and_says_why(deploy):
    site = deploy(caller("old"))
    both = caller("old") + caller("new")
    for text, cause in [
        ("[callers", "not valid TOML"),
        ("", "is empty"),
        (both + '[namespaces.a]\nleese = "1s"\n', "did you mean lease"),
        (both.replace("[callers.", "[caller."), "did you mean callers"),
        ('region = "eu"\nnamespaces.a.regional = true\n' + both, "only with a restart"),
    ]:
        assert cause in site.change(text, "settings_not_reloaded")["cause"]
        assert site.client("old").lookup("k").state is semel.State.ABSENT
    with pytest.raises(semel.AuthError):
        site.client("new").lookup("k")
    with pytest.raises(semel.UnknownNamespaceError):
        site.client("old", "a").lookup("k")


def test_a_refused_file_still_revokes_the_tokens_that_it_lacks(deploy):
    good = caller("kept") + caller("old")
    site = deploy(good)
    old = site.client("old")
    commented_out = "".join(f"# {line}\n" for line in caller("old").splitlines())
    for text, cause in [
        (caller("kept") + commented_out + '[namespaces.a]\nleese = "1s"\n', "did you mean lease"),
        ('region = "eu"\nnamespaces.a.regional = true\n' + caller("kept"), "only with a restart"),
    ]:
        assert old.lookup("k").state is semel.State.ABSENT
        assert cause in site.change(text, "settings_not_reloaded")["cause"]
        site.change("[callers", "settings_not_reloaded")
        with pytest.raises(semel.AuthError):
            old.lookup("k")
        assert site.client("kept").lookup("k").state is semel.State.ABSENT
        site.change(good)


def test_only_a_signal_revokes_the_last_token_and_that_lets_nobody_in(deploy):
    site = deploy(caller("old"), poll=0.05)
    refusal = site.change("[namespaces.a]\n", "settings_not_reloaded", hang_up=False)
    assert "removing the last caller" in refusal["cause"]
    assert site.client("old").lookup("k").state is semel.State.ABSENT
    site.change("[namespaces.a]\n", "settings_not_reloaded")
    for name in ("old", "stranger"):
        with pytest.raises(semel.AuthError):
            site.client(name).lookup("k")


def test_a_file_that_is_cut_at_any_line_takes_nothing_from_a_namespace(deploy):
    lines = ["[namespaces.default]", 'lease = "7s"', "[namespaces.orders]"]
    lines += ['on_unknown = "hold"', 'retention = "forever"']
    whole = caller("app") + "\n".join(lines)
    site = deploy(whole, poll=0.05)
    orders = site.client("app", "orders")

    for kept in range(len(lines)):
        grant = orders.claim(f"k{kept}", scope="", fingerprint="f")
        cut = caller("app") + "\n".join(lines[:kept])
        refusal = site.change(cut, "settings_not_reloaded", hang_up=False)
        assert "may be cut short" in refusal["cause"]
        orders.complete(f"k{kept}", grant.token)
        assert orders.lookup(f"k{kept}").expires_at is None
        site.change(whole, hang_up=False)

    # A new value cannot come from a cut, and a signal says that a removal is meant.
    site.change(whole.replace("7s", "5s"), hang_up=False)
    assert site.client("app").claim("k", scope="", fingerprint="f").lease == 5
    site.change(caller("app"), "settings_not_reloaded", hang_up=False)
    assert site.change(caller("app"))["namespaces"] == ["default"]


def test_a_change_that_a_typo_holds_up_shows_in_a_metric_until_it_is_in_force(deploy):
    site = deploy(caller("old"), poll=0.05)

    def refused():
        return metric(site.server.ops_address, "semel_settings_refused")

    assert refused() == 0
    site.change(caller("new") + "[namespace.a]\n", "settings_not_reloaded", hang_up=False)
    eventually(lambda: refused() == 1)
    site.change(caller("new") + "[namespaces.a]\n", hang_up=False)
    eventually(lambda: refused() == 0)
    with pytest.raises(semel.AuthError):
        site.client("old").lookup("k")


def test_a_setting_that_needs_a_restart_is_named_and_holds_up_no_revocation(deploy):
    site = deploy(caller("old"))
    line = site.change('log_level = "debug"\n' + caller("new"))
    assert (line["level"], line["needs_restart"]) == ("warning", ["log_level"])
    with pytest.raises(semel.AuthError):
        site.client("old").lookup("k")


def test_a_change_of_store_still_needs_its_confirmation(deploy):
    site = deploy(caller("app") + "[namespaces.orders]\n")
    client = site.client("app", "orders")
    client.complete("k", client.claim("k", scope="", fingerprint="f").token)
    moved = caller("app") + '[namespaces.orders]\nstore = "sqlite:///other.db"\n'

    refusal = site.change(moved, "settings_not_reloaded")["cause"]
    assert client.lookup("k").state is semel.State.COMPLETED

    (code,) = re.findall(r"--confirm-move (\S+)", refusal)
    site.change(f'confirm_move = "{code}"\n{moved}')
    assert client.lookup("k").state is semel.State.ABSENT


def test_sighup_without_a_file_leaves_the_server_serving(make_server):
    server = make_server()
    server.send_signal(signal.SIGHUP)
    eventually(lambda: server.events("settings_reloaded"))
    assert server.get("/readyz")[0] == 200
