"""Certificate files, which are loaded again when they change. Every TLS port uses this."""

import asyncio
import codecs
import logging
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path
from weakref import WeakValueDictionary

from semel_server.core.errors import ConfigError

log = logging.getLogger(__name__)

Contents = list[bytes | None]

_watchers: "WeakValueDictionary[int, CertificateWatcher]" = WeakValueDictionary()


class CertificateWatcher:
    """Watches certificate files, and calls `load` with their contents at once and on each change.

    `load` raises ConfigError for files that it cannot use, such as half-written ones. At first that
    stops the start. Later it is logged, and the last good files stay in use. `setting` names the
    files in an error.
    """

    def __init__(
        self, setting: str, paths: Sequence[Path | None], load: Callable[[Contents], None]
    ) -> None:
        self._setting, self._paths, self._load = setting, paths, load
        self._seen = self._read()
        self._use(self._seen)
        _watchers[id(self)] = self

    def reload(self) -> bool:
        """Return whether changed files were loaded. Each change is logged once."""
        before, self._seen = self._seen, []
        try:
            self._seen = self._read()
            if self._seen == before:
                return False
            self._use(self._seen)
        except ConfigError as error:
            self.refused = True
            if self._seen != before:
                log.warning("certificates_not_reloaded", extra={"cause": str(error)})
            return False
        log.info("certificates_reloaded")
        return True

    async def follow(self, seconds: float) -> None:
        """Check the files at this interval, until cancelled."""
        while True:
            await asyncio.sleep(seconds)
            self.reload()

    def _use(self, contents: Contents) -> None:
        self._load(contents)
        files = zip(self._paths, contents, strict=True)
        self.in_use = {path: data for path, data in files if path and data}
        # Whether the files have since changed into ones that cannot be used.
        self.refused = False

    def _read(self) -> Contents:
        try:
            return [
                path.read_bytes().removeprefix(codecs.BOM_UTF8) if path else None
                for path in self._paths
            ]
        except OSError as error:
            cause = f"cannot read {error.filename}: {error.strerror}"
            raise ConfigError(f"{self._setting}: {cause}") from None


def live_watchers() -> list[CertificateWatcher]:
    """Every watcher that this process still has. Any thread may call it."""
    return [watcher for reference in _watchers.valuerefs() if (watcher := reference())]


def keep_loaded(side: str, context: ssl.SSLContext, cert: Path, key: Path) -> CertificateWatcher:
    """Load a certificate into a TLS context, and return the watcher that reloads it.

    `side` starts its settings' names, as in `listen_cert`.
    """
    settings = f"{side}_cert and {side}_key"

    def load(_: Contents) -> None:
        try:
            # A failed load leaves a context half changed, so a spare one tries first.
            for each in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), context):
                each.load_cert_chain(cert, key, password="")
        except OSError as error:
            raise ConfigError(
                f"{settings} must be PEM files, and the key must be the certificate's own,"
                f" unencrypted ({error.strerror})"
            ) from None

    return CertificateWatcher(settings, (cert, key), load)
