"""The server's certificates, reloaded when their files change."""

import ssl
import time
from pathlib import Path

import grpc

from semel_server.config.certificates import CertificateWatcher, Contents
from semel_server.core.errors import ConfigError

# In seconds. gRPC asks for the certificate at every handshake.
_RELOAD_INTERVAL = 0.5


class Certificates:
    """Gives gRPC the server's certificate, and a new one once its files have changed."""

    def __init__(self, cert: Path, key: Path, client_ca: Path | None) -> None:
        self._cert, self._key, self._client_ca = cert, key, client_ca
        self._checked = time.monotonic()
        self._watcher = CertificateWatcher("tls", (cert, key, client_ca), self._load)

    def credentials(self) -> grpc.ServerCredentials:
        """With a client CA, a caller without a certificate that it signed cannot connect."""
        return grpc.dynamic_ssl_server_credentials(
            self._loaded,
            self._reload,  # type: ignore[arg-type]  # the stubs omit that it may return None
            require_client_authentication=self._client_ca is not None,
        )

    def _load(self, contents: Contents) -> None:
        # gRPC would accept bad files here, and fail each handshake.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self._cert, self._key, password="")
            if self._client_ca:
                context.load_verify_locations(self._client_ca)
        except OSError as error:
            raise ConfigError(
                "tls_cert, tls_key and tls_client_ca must be PEM files, and the key must be the"
                f" certificate's own, unencrypted ({getattr(error, 'reason', None) or 'not PEM'})"
            ) from None
        cert, key, client_ca = contents
        pair = (key or b"", cert or b"")
        self._loaded = grpc.ssl_server_certificate_configuration([pair], client_ca)

    def _reload(self) -> grpc.ServerCertificateConfiguration | None:
        """New certificates, or None to keep the present ones."""
        if time.monotonic() - self._checked < _RELOAD_INTERVAL:
            return None
        self._checked = time.monotonic()
        return self._loaded if self._watcher.reload() else None
