"""Where settings come from, and the one line that each mistake gives."""

import re

import pytest

from semel_server.config import Config, load
from semel_server.config.model import CallerConfig, NamespaceConfig, RegionConfig
from semel_server.core.commands import Policy
from semel_server.core.errors import ConfigError
from semel_server.core.limits import DAY, FOREVER, HOUR, SECOND
from tests.support.programs import ROOT

DIGEST = "ab" * 32
CALLER = f'[callers.a]\ntoken_sha256 = ["{DIGEST}"]\nnamespaces = ["default"]\nrole = "write"\n'
SAMPLE = f"""\
log_level = "warning"

[namespaces.payments]
retention = "72h"
on_unknown = "hold"

{CALLER}"""
EU = '[regions.eu]\naddress = "127.0.0.1:1"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, flags=None, **environ):
        path = tmp_path / "semel.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load({"config": str(path), **(flags or {})}, environ)

    return read


def test_defaults():
    config = load({}, {})
    assert (config.listen, config.ops_listen) == ("127.0.0.1:50051", "127.0.0.1:9464")
    assert (config.store_url, config.redis) == ("sqlite:///semel.db", None)
    policies = [namespace.policy(name) for name, namespace in config.served_namespaces.items()]
    assert policies == [Policy("default", 30 * SECOND, DAY, 7 * DAY, HOUR, False, DAY)]


def test_a_namespace_sets_its_policy(read):
    text = (
        'lease = "100ms"\nretention = "forever"\ntombstone = 0\ncache = "5m"\non_unknown = "hold"'
    )
    policy = read(f"[namespaces.a]\n{text}").namespaces["a"].policy("a")
    assert policy == Policy("a", 100_000, FOREVER, 0, 300 * SECOND, True, FOREVER)


def test_flags_beat_variables_which_beat_the_file(read):
    config = read(
        'store = "file"\nredis = "file"\nlog_level = "error"\ninsecure = true',
        {"store": "flag", "redis": None, "log_level": None},
        SEMEL_STORE="variable",
        SEMEL_REDIS=" variable\n",
        SEMEL_LOG_LEVEL="",
        SEMEL_INSECURE="false",
    )
    assert (config.store, config.redis, config.log_level) == ("flag", "variable", "error")
    assert not config.insecure


@pytest.mark.parametrize("text", ["512MiB", "512Mi", " 512 mi\n", "0.5Gi", "536870912"])
def test_memory_is_read_as_people_and_kubernetes_write_it(text):
    assert load({}, {"SEMEL_MEMORY_LIMIT": text}).memory_limit == 512 * 1024 * 1024


def test_a_variable_can_name_the_file(tmp_path):
    (tmp_path / "a.toml").write_text(SAMPLE)
    assert "payments" in load({}, {"SEMEL_CONFIG": str(tmp_path / "a.toml")}).namespaces


def test_variables_of_the_client_and_of_kubernetes_are_not_mistakes():
    names = "ADDRESS NAMESPACE TOKEN TLS TLS_CA PORT SERVICE_HOST REDIS_PORT PORT_50051_TCP_ADDR"
    assert load({}, {f"SEMEL_{name}": "x" for name in names.split()}) == Config()


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + SAMPLE.encode(),
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace('"72h"', '" 3 Days "').replace('"hold"', '"Hold "'),
        SAMPLE.replace(f'["{DIGEST}"]', f'"{DIGEST.upper()}"').replace('["default"]', '"default"'),
    ],
    ids=["byte order mark", "CRLF", "case and spaces", "a value for a list"],
)
def test_a_file_as_people_write_it(read, text):
    assert read(text) == read(SAMPLE)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("", "semel.toml is empty"),
        (SAMPLE.encode("utf-16"), "is not UTF-8"),
        ("\nstore = sqlite", "is not valid TOML: Invalid value (at line 2"),
        ('stor = "x"', "stor: unknown setting; did you mean store?"),
        ("colour = 1", "colour: unknown setting"),
        ("[namespace.a]", "namespace: unknown setting; did you mean namespaces?"),
        ('retention = "1h"', "retention: belongs under [namespaces.NAME]"),
        ('[namespaces.a]\nredis = "x"', "namespaces.a.redis: belongs at the top of the file"),
        (
            '[namespaces.a]\nretension = "1h"',
            "a.retension: unknown setting; did you mean retention?",
        ),
        ('[namespaces]\nlease = "1s"', "namespaces.lease: must be a table"),
        ("[[namespaces]]", "namespaces: must be a table"),
        ('[namespaces."a b"]', "namespaces.a b: must be 1 to 63 letters"),
        ("[namespaces.a]\nlease = 30", "namespaces.a.lease: 30 is not a duration"),
        ('[namespaces.a]\nlease = "99ms"', "namespaces.a.lease: must be 100ms to 24h"),
        ('[namespaces.a]\nlease = "24h1ms"', "namespaces.a.lease: must be 100ms to 24h"),
        ('[namespaces.a]\nretention = "999ms"', "namespaces.a.retention: must be 1s or more"),
        ("[namespaces.a]\nretention = 0", "namespaces.a.retention: must be 1s or more"),
        ('[namespaces.a]\nretention = "6M"', "namespaces.a.retention: '6M' is ambiguous"),
        ('[namespaces.a]\non_unknown = "reconcile"', "a.on_unknown: Input should be 'retry' or"),
        ("memory_limit = 512", 'memory_limit: must be at least "128MiB", not 512 bytes'),
        ('memory_limit = "lots"', "memory_limit: could not parse value and unit"),
        ('listen = "50051"', "listen: must be a host and a port"),
        ('ops_listen = "localhost:65536"', "ops_listen: must be a host and a port"),
        ('listen = ":50051"\ninsecure = true', "needs an explicit --store"),
        ('listen = "[::]:50051"\nstore = "x"', "needs TLS"),
        ('listen = ":1"\nstore = "x"\ntls_cert = "c"\ntls_key = "k"', "[callers]"),
        ('tls_cert = "c"', "tls_cert and tls_key must be set together"),
        ('tls_client_ca = "c"', "tls_client_ca needs tls_cert"),
        (CALLER.replace(DIGEST, "hunter2"), "callers.a.token_sha256.0: must be 64 hex digits"),
        (CALLER.replace('role = "write"', ""), "callers.a.role: must be set"),
        (CALLER.replace("role", "rol"), "callers.a.rol: unknown setting; did you mean role?"),
        (CALLER.replace("default", "typo"), "callers.a.namespaces: 'typo' is not configured"),
        (CALLER + CALLER.replace(".a", ".b"), "callers.b: shares a token with callers.a"),
        (EU, "regions: set `region`"),
        (f'region = "EU"\n{EU}', "region: 'EU' differs from [regions.eu] in case"),
        ('region = "us"', "at least one namespace"),
        ('region = "us"\n[namespaces.a]', "namespaces.a: with `region` set, choose"),
        ('region = "us"\n[namespaces.a]\nhome = "eu"', "a.home: there is no [regions.eu]"),
        ('region = "us"\n[namespaces.a]\nhome = "us"\nregional = true', "exclude each other"),
        ('[namespaces.a]\nhome = "eu"', "namespaces.a.home: set `region`"),
        ('store = ["postgresql://me:hunter2@db"]', "store: Input should be a valid string"),
    ],
)
def test_a_mistake_in_the_file_is_named(read, text, line):
    with pytest.raises(ConfigError) as caught:
        read(text)
    assert line in str(caught.value)
    assert "\n" not in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("variable", "line"),
    [
        ("SEMEL_STORE_URL", "SEMEL_STORE_URL: unknown setting; did you mean SEMEL_STORE?"),
        ("SEMEL_RETENTION", "SEMEL_RETENTION: this can be set only in the --config file"),
        ("SEMEL_CONFIG", "config: cannot read absent: No such file"),
        ("SEMEL_INSECURE", "insecure: Input should be a valid boolean"),
    ],
)
def test_a_mistake_in_a_variable_is_named(variable, line):
    with pytest.raises(ConfigError, match=re.escape(line)):
        load({}, {variable: "absent"})


def test_an_empty_store_variable_is_not_taken_for_the_default():
    assert load({}, {"SEMEL_STORE": ""}).store_url == ""


def test_the_reference_lists_every_setting_and_its_example_loads(read):
    page = (ROOT / "docs/reference/configuration.md").read_text()
    for section in (Config, NamespaceConfig, RegionConfig, CallerConfig):
        for name in section.model_fields:
            assert f"| `{name}` |" in page or f"`[{name}.NAME]`" in page, name
    (example,) = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert read(example).namespaces
