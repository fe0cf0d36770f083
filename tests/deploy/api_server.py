"""A real kube-apiserver and its etcd, on loopback. With no controllers, no pod is ever made."""

import ssl

import httpx

from tests.support.daemon import Daemon, run
from tests.support.ports import HOST, free_port
from tests.support.programs import program

_TOKEN = "a-token-for-kubectl"


def _answers(url, **options):
    try:
        return httpx.get(url, trust_env=False, **options).status_code == 200
    except httpx.TransportError:
        return False


class Etcd(Daemon):
    def __init__(self):
        super().__init__("etcd")
        self.url, self._peer_url = (f"http://{HOST}:{free_port()}" for _ in range(2))

    def command(self):
        return [
            program("etcd"),
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={self._peer_url}",
            f"--initial-advertise-peer-urls={self._peer_url}",
            f"--initial-cluster=default={self._peer_url}",
        ]

    def ready(self):
        return _answers(f"{self.url}/health")


class ApiServer(Daemon):
    def __init__(self, etcd, certificates):
        super().__init__("kube-apiserver")
        self._etcd, self._certificates, self._port = etcd, certificates, free_port()
        self._url = f"https://{HOST}:{self._port}"
        (self.directory / "tokens.csv").write_text(f"{_TOKEN},admin,1,system:masters\n")

    def command(self):
        pair = self._certificates.server
        return [
            program("kube-apiserver"),
            f"--etcd-servers={self._etcd.url}",
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self._port}",
            f"--tls-cert-file={pair.cert}",
            f"--tls-private-key-file={pair.key}",
            "--token-auth-file=tokens.csv",
            f"--service-account-issuer={self._url}",
            f"--service-account-key-file={pair.cert}",
            f"--service-account-signing-key-file={pair.key}",
            "--service-cluster-ip-range=10.96.0.0/16",
        ]

    def ready(self):
        trust = ssl.create_default_context(cafile=self._certificates.ca)
        bearer = {"Authorization": f"Bearer {_TOKEN}"}
        return _answers(f"{self._url}/readyz", verify=trust, headers=bearer)

    def kubectl(self, *arguments, **options):
        (self.directory / "kubeconfig").touch()
        connection = [
            f"--kubeconfig={self.directory}/kubeconfig",
            f"--cache-dir={self.directory}/cache",
            f"--server={self._url}",
            f"--certificate-authority={self._certificates.ca}",
            f"--token={_TOKEN}",
        ]
        return run(program("kubectl"), *connection, *arguments, **options)
