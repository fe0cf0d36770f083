"""Reloads a running server's callers and namespaces when its settings file changes."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

from semel_server.app.server import Server
from semel_server.config import Config
from semel_server.config.load import token_digests_in
from semel_server.core.errors import ConfigError
from semel_server.service.access import Access
from semel_server.telemetry.recorder import NamespaceCounts

log = logging.getLogger(__name__)

_RELOADED = ("callers", "namespaces", "confirm_move")


class Reloader:
    """Reloads the settings when the file changes, or when `semel serve` calls `ask` on SIGHUP.

    `read` gathers the settings afresh, or raises ConfigError. `path` is the file among them.
    """

    def __init__(self, server: Server, read: Callable[[], Config], path: Path | None) -> None:
        self._server = server
        self._read = read
        self._path = path
        self._asked = asyncio.Event()
        # Why the settings in force are not the file's, if they are not.
        self._failure = ""

    def ask(self) -> None:
        self._asked.set()

    async def run(self) -> None:
        # Starting from nothing also catches a change made while the server was starting.
        loaded: bytes | None = None
        seen = loaded
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._server.timings.settings_poll):
                    await self._asked.wait()
            asked = self._asked.is_set()
            self._asked.clear()
            before, seen = seen, self._contents()
            # A file that is still changing is left alone. A failure is tried again, as its cause
            # may be a store that was down.
            if asked or (seen == before and (seen != loaded or self._failure)):
                await self._reload(asked)
                loaded = seen

    def _contents(self) -> bytes | None:
        with contextlib.suppress(OSError):
            return self._path.read_bytes() if self._path else None
        return None

    async def _reload(self, asked: bool) -> None:
        running = self._server.config
        try:
            wanted = self._read()
            if not asked:
                _refuse_if_cut(running, wanted)
            await self._apply(running, wanted)
        except ConfigError as error:
            self._revoke_missing_tokens(asked)
            if asked or str(error) != self._failure:
                log.error("settings_not_reloaded", extra={"cause": str(error)})
            self._failure = str(error)
            self._server.recorder.settings_refused = True
            return
        if asked or self._failure or wanted != running:
            left = [name for name, value in wanted if value != getattr(self._server.config, name)]
            about = {"namespaces": list(self._server.routes), "needs_restart": left}
            log.log(logging.WARNING if left else logging.INFO, "settings_reloaded", extra=about)
        self._failure = ""
        self._server.recorder.settings_refused = False

    def _revoke_missing_tokens(self, asked: bool) -> None:
        """Revoke the tokens that a refused file no longer has, if it is TOML at all."""
        if self._path is None:
            return
        with contextlib.suppress(ConfigError):
            digests = token_digests_in(self._path)
            # A file with no token left may be cut short, and it would lock every caller out.
            if digests or asked:
                self._server.access.revoke_all_but(digests)

    async def _apply(self, running: Config, wanted: Config) -> None:
        """Apply all of the reloadable settings, or none of them."""
        server = self._server
        # Namespaces name regions, so they were checked against the wrong ones.
        if (wanted.region, wanted.regions) != (running.region, running.regions):
            raise ConfigError("region and regions change only with a restart")
        config = running.model_copy(update={name: getattr(wanted, name) for name in _RELOADED})
        if config == running:
            server.access.replace(config.callers)  # A refused file may have revoked some.
            return
        Access(running.callers).replace(config.callers)  # a dry run: routes cannot be put back
        counts = {name: NamespaceCounts() for name in config.served_namespaces}
        server.recorder.namespaces = counts | server.recorder.namespaces
        await server.routing.apply(config)
        server.access.replace(config.callers)
        server.config = config


def _refuse_if_cut(running: Config, wanted: Config) -> None:
    """Raise ConfigError if the settings file looks truncated.

    A file that is cut at a line may still parse. It can lack settings, but has no new values. So a
    namespace, or one of its settings, is not taken away merely because the file lacks it.
    """
    missing = []
    for name, old in running.served_namespaces.items():
        new = wanted.served_namespaces.get(name)
        if new is None:
            missing.append(f"[namespaces.{name}]")
            continue
        missing += [
            f"namespaces.{name}.{setting}"
            for setting in sorted(old.model_fields_set - new.model_fields_set)
            if getattr(old, setting) != getattr(new, setting)
        ]
    if missing:
        raise ConfigError(
            f"config: the file no longer has {', '.join(missing)}, so it may be cut short. If that"
            " is meant, send SIGHUP or restart the server"
        )
