"""libfaketime, to load with LD_PRELOAD.

Its own command passes no signals on, and fails if a killed process once had the same id.
"""

from pathlib import Path

from tests.support import janitor
from tests.support.daemon import Daemon
from tests.support.programs import program


def library() -> str:
    """The build that is safe with threads, where Debian or conda-forge puts it."""
    prefix = Path(program("faketime")).resolve().parents[1]
    for pattern in ("lib/faketime", "lib/*/faketime"):
        for path in prefix.glob(f"{pattern}/libfaketimeMT.so.1"):
            return str(path)
    raise FileNotFoundError(f"libfaketimeMT.so.1 is not under {prefix}/lib")


class SteppingClock:
    """A time of day that a test can move while daemons run.

    If `cached`, each process follows within a second, which is far cheaper than at once.
    """

    def __init__(self, *, cached: bool = False) -> None:
        directory = janitor.scratch_directory("clock")
        directory.chmod(0o755)
        self._file = directory / "offset"
        self._cached = cached
        self.set(0)

    def give_to(self, daemon: Daemon) -> None:
        """Call it before the daemon starts."""
        # After any change of user: the library's semaphore belongs to whoever first loads it.
        daemon.as_user += [
            program("env"),
            f"LD_PRELOAD={library()}",
            f"FAKETIME_TIMESTAMP_FILE={self._file}",
            "FAKETIME_CACHE_DURATION=1" if self._cached else "FAKETIME_NO_CACHE=1",
            "FAKETIME_DONT_FAKE_MONOTONIC=1",
            "FAKETIME_FORCE_MONOTONIC_FIX=0",
        ]

    def set(self, seconds: int) -> None:
        """Put the clock this far ahead of the real one, or behind it."""
        draft = self._file.with_suffix(".new")
        draft.write_text(f"{seconds:+d}s\n")
        draft.replace(self._file)
