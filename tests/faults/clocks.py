"""A time of day that the harness can step while a process runs."""

from collections.abc import Callable

from tests.support import faketime, janitor
from tests.support.waiting import eventually


class SteppedClock:
    """For processes started with `env`. The `faketime` command could set only one offset.

    If `cached`, each process follows within a second, which is far cheaper than at once.
    """

    def __init__(self, *, cached: bool) -> None:
        directory = janitor.scratch_directory("clock")
        directory.chmod(0o755)
        self._file = directory / "offset"
        self._file.write_text("+0")
        self.env = {
            "LD_PRELOAD": faketime.library(),
            "FAKETIME_TIMESTAMP_FILE": str(self._file),
            "FAKETIME_CACHE_DURATION" if cached else "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        }

    def step(self, offset: int, shown_offset: Callable[[], float]) -> None:
        """Set the clock this many seconds wrong, and wait until the process shows that."""
        draft = self._file.with_suffix(".new")
        draft.write_text(f"{offset:+}")
        draft.replace(self._file)
        eventually(lambda: abs(shown_offset() - offset) < 30, what="the clock to step")
