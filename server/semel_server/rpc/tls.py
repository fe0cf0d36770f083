"""The server's certificates, reloaded when their files change."""

import codecs
import logging
import ssl
import time
from collections.abc import Sequence
from pathlib import Path

import grpc

from semel_server.core.errors import ConfigError

log = logging.getLogger(__name__)

# In seconds. gRPC asks for the certificate at every handshake.
_RELOAD_INTERVAL = 0.5


def read_files(paths: Sequence[Path | None]) -> list[bytes | None]:
    return [path.read_bytes().removeprefix(codecs.BOM_UTF8) if path else None for path in paths]


class Certificates:
    """Keeps the last good set while the files are missing, half written or do not match."""

    def __init__(self, cert: Path, key: Path, client_ca: Path | None) -> None:
        self._cert, self._key, self._client_ca = cert, key, client_ca
        self._checked = time.monotonic()
        self._files: list[bytes | None] = []

    def credentials(self) -> grpc.ServerCredentials:
        """With a client CA, a caller without a certificate that it signed cannot connect."""
        return grpc.dynamic_ssl_server_credentials(
            self._load(),
            self._reload,  # type: ignore[arg-type]  # the stubs omit that it may return None
            require_client_authentication=self._client_ca is not None,
        )

    def _load(self) -> grpc.ServerCertificateConfiguration:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            self._files = self._read()
            context.load_cert_chain(self._cert, self._key, password="")
            if self._client_ca:
                context.load_verify_locations(self._client_ca)
        except ssl.SSLError as error:
            raise ConfigError(
                "tls_cert, tls_key and tls_client_ca must be PEM files, and the key must be the"
                f" certificate's own, unencrypted ({error.reason or 'not PEM'})"
            ) from None
        except OSError as error:
            raise ConfigError(f"tls: cannot read {error.filename}: {error.strerror}") from None
        cert, key, client_ca = self._files
        return grpc.ssl_server_certificate_configuration([(key or b"", cert or b"")], client_ca)

    def _read(self) -> list[bytes | None]:
        return read_files([self._cert, self._key, self._client_ca])

    def _reload(self) -> grpc.ServerCertificateConfiguration | None:
        """New certificates, or None to keep the present ones."""
        if time.monotonic() - self._checked < _RELOAD_INTERVAL:
            return None
        self._checked = time.monotonic()
        try:
            if self._read() == self._files:
                return None
            loaded = self._load()
        except (ConfigError, OSError) as error:
            log.warning("certificates_not_reloaded", extra={"cause": str(error)})
            return None
        log.info("certificates_reloaded")
        return loaded
