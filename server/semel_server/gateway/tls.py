"""TLS on the gateway's own port, and towards the upstream."""

import logging
import ssl
from pathlib import Path

from semel_server.core.errors import ConfigError

log = logging.getLogger(__name__)


def upstream_context(ca: Path | None) -> ssl.SSLContext:
    """Verifies the upstream against `ca` alone, or without one against the system's roots."""
    try:
        context = ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise ConfigError(f"upstream_ca: no PEM certificate in {ca} ({error.strerror})") from None
    if ca:
        # Python 3.13 refuses private authorities that other programs accept.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


class Certificate:
    """Keeps a certificate in a context as its files change. `side` starts its settings' names."""

    def __init__(self, side: str, context: ssl.SSLContext, cert: Path, key: Path) -> None:
        self._side, self._context, self._cert, self._key = side, context, cert, key
        self._seen = self._changed_at()
        self._load()

    def reload(self) -> None:
        """Keeps the last good pair while the files are missing, half written or do not match."""
        if (seen := self._changed_at()) == self._seen:
            return
        self._seen = seen
        try:
            self._load()
        except ConfigError as error:
            log.warning("certificates_not_reloaded", extra={"cause": str(error)})
        else:
            log.info("certificates_reloaded")

    def _changed_at(self) -> list[int]:
        try:
            return [path.stat().st_ctime_ns for path in (self._cert, self._key)]
        except OSError:
            return []

    def _load(self) -> None:
        try:
            # A failed load leaves a context half changed, so a spare one tries first.
            for context in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self._context):
                context.load_cert_chain(self._cert, self._key, password="")
        except OSError as error:
            raise ConfigError(
                f"{self._side}_cert and {self._side}_key must be PEM files, and the key must be the"
                f" certificate's own, unencrypted ({error.strerror})"
            ) from None
