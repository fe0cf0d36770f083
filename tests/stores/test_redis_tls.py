"""Certificates that other Redis clients accept, under the defaults of Python 3.13."""

import ssl

import pytest

from semel_server.core.errors import ConfigError
from tests.support.certificates import Certificates
from tests.support.ports import HOST, free_port


@pytest.fixture(autouse=True)
def strict_by_default(monkeypatch):
    create = ssl.create_default_context

    def create_strict(*args, **options):
        context = create(*args, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)


@pytest.fixture
def sparse():
    return Certificates(sparse=True)


@pytest.fixture
def url(make_redis, sparse):
    port = free_port()
    files = {"tls-cert-file": sparse.server.cert, "tls-key-file": sparse.server.key}
    make_redis({"tls-port": port, "tls-auth-clients": "no", **files})
    return f"rediss://{HOST}:{port}"


async def test_a_named_authority_needs_no_key_usage_or_key_id(url, sparse, open_front, open_store):
    assert (await open_front(f"{url}?ssl_ca_certs={sparse.ca}")).up
    await open_store(f"{url}?ssl_ca_certs={sparse.ca}")


async def test_another_authority_is_still_refused(url, certificates, open_front):
    with pytest.raises(ConfigError, match="not trusted"):
        await open_front(f"{url}?ssl_ca_certs={certificates.ca}")


async def test_a_url_without_the_tls_that_redis_wants_is_refused(url, open_front):
    with pytest.raises(ConfigError, match="wants TLS"):
        await open_front(url.replace("rediss:", "redis:"))


async def test_a_missing_client_certificate_is_refused(make_redis, sparse, open_front):
    port, files = (
        free_port(),
        {"cert": sparse.server.cert, "key": sparse.server.key, "ca-cert": sparse.ca},
    )
    make_redis({"tls-port": port, **{f"tls-{name}-file": path for name, path in files.items()}})
    with pytest.raises(ConfigError, match="wants a client certificate"):
        await open_front(f"rediss://{HOST}:{port}?ssl_ca_certs={sparse.ca}")
