"""Runs the manifests' pods from the image, set up as docs/how-to/kubernetes.md says."""

import contextlib
import hashlib
import time

import jwt

import semel
from tests.deploy.container import loopback_address
from tests.deploy.manifests import container_of, pod_of, render
from tests.support.server import http_get

TOKENS = {name: f"a-token-for-{name}" for name in ("checkout", "oncall", "reconciler")}
RECONCILE_SECRET = "a-secret-for-the-endpoint"
CONSOLE_HOST = "semel.example.com"
SERVER_HOST = "semel-headless.semel.svc"
_JWKS = "https://login.example.com/.well-known/jwks.json"
_LOGIN_CERTIFICATE = "/etc/semel/config/login.crt"


def _digest(caller):
    return hashlib.sha256(TOKENS[caller].encode()).hexdigest()


_MORE_CALLERS = "".join(
    f'[callers.{name}]\ntoken_sha256 = ["{_digest(name)}"]\nnamespaces = ["*"]\nrole = "{role}"\n'
    for name, role in (("oncall", "admin"), ("reconciler", "reconciler"))
)


class Cluster:
    """Each pod has a loopback address of its own, and finds the others in its /etc/hosts."""

    def __init__(self, image, certificates, closing):
        self._image, self._certificates, self._closing = image, certificates, closing
        self._login = certificates.issue("login")
        self.hosts = {}

    def address_of(self, host):
        return self.hosts.setdefault(host, loopback_address())

    def pod(self, name, host=None, *, store="", redis="", **options):
        """The container of deploy/NAME, not started. With no `host` it has no network."""
        ip = self.address_of(host) if host else None
        objects = render(name)
        for data in (it["data"] for it in objects if it["kind"] == "ConfigMap"):
            self._fill_in(data, ip)
        secrets = self._secrets([host, ip] if host else [], store, redis)
        pod = container_of(self._image, objects, secrets, ip=ip, **options)
        self._closing(contextlib.closing(pod))
        [pod.spec] = pod_of(objects)["containers"]
        pod.resolve(self.hosts)
        return pod

    def connect(self, server, namespace="payments", token=TOKENS["checkout"], timeout=60):
        options = {"token": token, "tls_ca": self._certificates.ca, "timeout": timeout}
        return self._closing(semel.Client(f"{server.ip}:50051", namespace=namespace, **options))

    def user_token(self):
        """What the login service would give a customer of the shop."""
        claims = {"iss": "https://login.example.com/", "aud": "shop", "sub": "ann"}
        return jwt.encode(
            claims | {"exp": time.time() + 3600}, self._login.key.read_text(), "ES256"
        )

    def _fill_in(self, data, ip):
        """Replace a ConfigMap's placeholders, as its user would."""
        if text := data.get("semel.toml"):
            text = text.replace("CHECKOUT_TOKEN_SHA256", _digest("checkout"))
            data["semel.toml"] = text + _MORE_CALLERS
        if text := data.get("gateway.toml"):
            text = text.replace(_JWKS, _LOGIN_CERTIFICATE)
            data["gateway.toml"] = text.replace("127.0.0.1", ip or "127.0.0.1")
            data["login.crt"] = self._login.cert.read_text()

    def _secrets(self, names, store, redis):
        pair = self._certificates.issue("pod", names)
        authority = {"ca.crt": self._certificates.ca.read_text()}
        tls = {"tls.crt": pair.cert.read_text(), "tls.key": pair.key.read_text()}
        return {
            "semel-stores": {"SEMEL_STORE": store, "SEMEL_REDIS": redis},
            "semel-tls": tls | authority,
            "semel-console-tls": tls,
            "semel-reconciler": {
                "SEMEL_TOKEN": TOKENS["reconciler"],
                "SEMEL_RECONCILE_SECRET": RECONCILE_SECRET,
            },
            "shop-semel": {"token": TOKENS["checkout"]} | authority,
        }


def ops_address(pod):
    [port] = [port["containerPort"] for port in pod.spec["ports"] if port["name"] == "ops"]
    return f"{pod.ip}:{port}"


def probes(pod):
    """The statuses that the pod's probes get."""
    requests = [pod.spec[name]["httpGet"] for name in pod.spec if name.endswith("Probe")]
    assert {request["port"] for request in requests} == {"ops"}
    return {http_get(ops_address(pod), request["path"])[0] for request in requests}
