"""Settings as people write them, and the mistakes that stop the start."""

import re

import pytest
import typer

from semel_server.cli import app
from semel_server.config.load import load_as
from semel_server.core.errors import ConfigError
from semel_server.gateway.settings import GatewaySettings
from tests.support.programs import ROOT

pytestmark = pytest.mark.fast

FLAGS = {"upstream": "localhost:3000", "operation": "shop", "on_unknown": "hold"}
HEADER = FLAGS | {"caller_header": "X-User-Id"}
JWT = FLAGS | {"caller_jwt": "key.pem", "jwt_issuer": "i", "jwt_audience": "a"}


def load(tmp_path, flags, text="", environ=None):
    if text:
        (tmp_path / "gateway.toml").write_bytes(text.encode())
        flags = flags | {"config": str(tmp_path / "gateway.toml")}
    return load_as(GatewaySettings, flags, environ or {})


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    text = '\ufeffoperation = "file"\r\nwait = "2 seconds"\r\nmax_body = "64 KiB"\r\nlease = "1m"'
    environ = {
        "SEMEL_OPERATION": "variable",
        "SEMEL_WAIT": "3s",
        "SEMEL_ADDRESS": "semel:50051",
        "SEMEL_TRUSTED_PROXIES": "10.1.2.3/8, ::1",
        "SEMEL_OBSERVE": "True",
        "SEMEL_TOKEN": "the client's",
        "SEMEL_GATEWAY_PORT": "tcp://10.0.0.1:80",
    }
    settings = load(tmp_path, HEADER | {"on_unknown": " Hold"}, text, environ)
    assert (settings.operation, settings.wait, settings.max_body) == ("shop", 3, 65536)
    assert (settings.address, settings.upstream) == ("semel:50051", "http://localhost:3000")
    assert list(map(str, settings.believed)) == ["10.0.0.0/8", "::1/128"]
    assert settings.observe


def test_a_route_starts_from_the_top_of_the_file(tmp_path):
    text = (
        'key_header = "X-Key"\nrequired = true\n[routes.a]\npath = "/a"\nkey = "/id"\nwait = "1s"'
    )
    settings = load(tmp_path, HEADER, text)
    route = settings.protection(settings.routes["a"])
    assert (route.operation, route.required, route.wait) == ("shop", True, 1)
    assert (route.key, route.key_header) == ("/id", None)


def test_loopback_is_not_believed_by_a_gateway_that_listens_beyond_it(tmp_path):
    assert load(tmp_path, JWT | {"listen": ":8080"}).believed == []


@pytest.mark.parametrize(
    ("flags", "text", "expected"),
    [
        (FLAGS, "", "exactly one of"),
        (HEADER | {"single_tenant": True}, "", "exactly one of"),
        (HEADER | {"operation": None}, "", "operation: must be set"),
        (HEADER | {"on_unknown": None}, "", "on_unknown: must be"),
        (HEADER | {"upstream": None}, "", "upstream: must be set"),
        (HEADER | {"upstream": "http://ann:hunter2@shop"}, "", "upstream: must be a scheme"),
        (HEADER | {"upstream": "http://shop/api"}, "", "upstream: must be a scheme"),
        (HEADER | {"upstream": "ftp://shop"}, "", "upstream: must be a scheme"),
        (HEADER | {"upstream": "localhost:8080"}, "", "the gateway's own address"),
        (HEADER | {"listen": "0.0.0.0:80"}, "", "--trusted-proxies"),
        (HEADER | {"trusted_proxies": "nginx"}, "", "trusted_proxies"),
        (HEADER | {"caller_header": "Authorization"}, "", "a credential would be stored"),
        (HEADER | {"caller_header": "X-User-Id:"}, "", "caller_header: must be a name"),
        (HEADER | {"jwt_claim": "sub"}, "", "jwt_claim needs --caller-jwt"),
        (HEADER | {"listen_cert": "a.pem"}, "", "listen_cert and listen_key"),
        (HEADER | {"upstream_ca": "a.pem"}, "", "https://"),
        (HEADER | {"upstream_timeout": "30"}, "", "upstream_timeout: '30' is not a duration"),
        (HEADER | {"max_body": "1GB"}, "", "max_buffered: must be"),
        (FLAGS | {"caller_api_key": "Cookie"}, "", "cookies change"),
        (JWT | {"jwt_audience": None}, "", "--jwt-audience"),
        (JWT | {"caller_jwt": "http://login.example/jwks"}, "", "https://"),
        (JWT | {"listen": ":80", "embedded": "127.0.0.1:0"}, "", "--address"),
        (HEADER, "protect = false", "protect: false everywhere"),
        (HEADER, '[routes.a]\nmethod = "POST"', "routes.a.method: .*did you mean methods"),
        (HEADER, '[routes.a]\npath = "a"', "routes.a.path: must start"),
        (HEADER, '[routes.a]\npath = "/a/*/b"', "routes.a.path: may have"),
        (HEADER, '[routes.a]\npath = "/a"\nlisten = ":1"', "belongs at the top"),
        (HEADER, '[routes.a]\npath = "/a"\nkey_only = true', "routes.a.operation: .*its own"),
        (HEADER, "key_only = true", r"key_only: belongs in a \[routes.NAME\]"),
        (HEADER, '[[routes]]\npath = "/a"', r"\[routes.NAME\]"),
        (HEADER, 'classify = {409 = "again"}', "classify.409"),
    ],
)
def test_mistakes_are_named(tmp_path, flags, text, expected):
    with pytest.raises(ConfigError, match=expected) as refusal:
        load(tmp_path, flags, text)
    assert "hunter2" not in str(refusal.value)


def test_the_reference_has_every_setting_and_every_flag_is_one():
    page = (ROOT / "docs/reference/gateway.md").read_text()
    settings = set(GatewaySettings.model_fields) - {"routes"}
    assert settings - set(re.findall(r"`(\w+)`", page)) == set()
    flags = {option.name for option in typer.main.get_command(app).commands["gateway"].params}
    assert flags - settings == {"config"}
