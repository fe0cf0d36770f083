"""libfaketime, to load with LD_PRELOAD.

Its own command passes no signals on, and fails if a killed process once had the same id.
"""

from pathlib import Path

from tests.support.programs import program


def library() -> str:
    """The build that is safe with threads, where Debian or conda-forge puts it."""
    prefix = Path(program("faketime")).resolve().parents[1]
    for pattern in ("lib/faketime", "lib/*/faketime"):
        for path in prefix.glob(f"{pattern}/libfaketimeMT.so.1"):
            return str(path)
    raise FileNotFoundError(f"libfaketimeMT.so.1 is not under {prefix}/lib")
