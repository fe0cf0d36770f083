"""TLS, mutual TLS and rotation, as the Python client sees them."""

import asyncio
import json
import shutil

import pytest

from semel import AsyncClient, AuthError, Client, Outcome, State, UnavailableError
from semel_server.core.errors import ConfigError
from tests.ops.helpers import new_key, serve
from tests.support.certificates import Certificates
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def other():
    """A second authority."""
    return Certificates()


@pytest.fixture
def files(tmp_path, certificates):
    """The server's own copies, which a test may replace."""
    sources = {
        "tls_cert": certificates.server.cert,
        "tls_key": certificates.server.key,
        "tls_client_ca": certificates.ca,
    }
    return {name: shutil.copy(path, tmp_path / name) for name, path in sources.items()}


@pytest.fixture
def start(closing, tmp_path):
    return lambda **settings: closing(serve(store=f"sqlite:///{tmp_path}/semel.db", **settings))


def as_holder_of(pair):
    return {"tls_cert": pair.cert, "tls_key": pair.key}


def admitted(server, **settings):
    """Whether a new connection gets an answer. A refusal can only be seen by waiting for it."""
    with Client(server.address, timeout=1, **settings) as client:
        try:
            return client.lookup("k").state is State.ABSENT
        except UnavailableError:
            return False


def test_mutual_tls_admits_only_the_authoritys_certificates(start, files, certificates, other):
    server = start(**files)
    trusting = {"tls_ca": certificates.ca}
    eventually(lambda: admitted(server, **trusting, **as_holder_of(certificates.client)))
    assert not admitted(server)
    assert not admitted(server, **trusting)
    assert not admitted(server, **trusting, **as_holder_of(other.client))
    assert not admitted(server, **trusting, **as_holder_of(certificates.issue("old", expired=True)))
    assert not admitted(server, tls_ca=other.ca, **as_holder_of(certificates.client))


def test_files_saved_on_windows_work_on_both_sides(start, files):
    for path in files.values():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    server = start(**files)
    own = {"tls_cert": files["tls_cert"], "tls_key": files["tls_key"]}
    eventually(lambda: admitted(server, tls_ca=files["tls_client_ca"], **own))


def test_a_token_from_the_command_line_works_in_both_clients(
    start, files, certificates, semel, monkeypatch
):
    made = json.loads(semel("token", "checkout", "--json").out)
    caller = {"token_sha256": [made["token_sha256"]], "namespaces": ["default"], "role": "write"}
    server = start(**files, callers={"checkout": caller})
    monkeypatch.setenv("SEMEL_ADDRESS", server.address)
    monkeypatch.setenv("SEMEL_TLS_CA", str(certificates.ca))
    monkeypatch.setenv("SEMEL_TLS_CERT", str(certificates.client.cert))
    monkeypatch.setenv("SEMEL_TLS_KEY", str(certificates.client.key))
    with Client() as client, pytest.raises(AuthError):
        client.claim("k", scope="", fingerprint="f")
    monkeypatch.setenv("SEMEL_TOKEN", made["token"])
    with Client() as client:
        assert client.claim("k", scope="", fingerprint="f").outcome is Outcome.ACQUIRED

    async def retry():
        async with AsyncClient() as client:
            return await client.claim("k", scope="", fingerprint="f")

    assert asyncio.run(retry()).outcome is Outcome.IN_PROGRESS


def test_certificates_rotate_without_a_restart(start, files, certificates, other, closing, caplog):
    server = start(**files)
    old = {"tls_ca": certificates.ca, **as_holder_of(certificates.client)}
    new = {"tls_ca": other.ca, **as_holder_of(other.client)}
    connected = closing(Client(server.address, **old))
    assert connected.claim(new_key(), scope="", fingerprint="f").outcome is Outcome.ACQUIRED

    # Half way through, the certificate and the key do not match.
    shutil.copy(other.server.cert, files["tls_cert"])
    eventually(lambda: admitted(server, **old) and "certificates_not_reloaded" in caplog.messages)
    eventually(lambda: admitted(server, **old))

    shutil.copy(other.server.key, files["tls_key"])
    shutil.copy(other.ca, files["tls_client_ca"])
    eventually(lambda: admitted(server, **new))
    assert not admitted(server, tls_ca=other.ca, **as_holder_of(certificates.client))
    assert connected.claim(new_key(), scope="", fingerprint="f").outcome is Outcome.ACQUIRED


@pytest.mark.parametrize("setting", ["tls_cert", "tls_key", "tls_client_ca"])
def test_a_bad_file_stops_the_start_and_is_named(start, files, setting):
    files[setting].write_text("not PEM")
    with pytest.raises(ConfigError, match="must be PEM files"):
        start(**files)
    files[setting].unlink()
    with pytest.raises(ConfigError, match=f"cannot read .*{setting}"):
        start(**files)
