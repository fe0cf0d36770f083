"""Semel with one safeguard patched out, which the checker must notice.

Each patch imports what it changes, since it runs in only some of a run's processes.
"""

import os
from collections.abc import Callable
from typing import NamedTuple


class Mutant(NamedTuple):
    side: str
    """`client`, `gateway` or `server`. A gateway is a client too."""
    patch: Callable[[], None]


def results_given_up() -> None:
    """The client stops trying to record at `record_timeout`."""
    from semel._transport.recorder import Recorder

    _replace(Recorder, "_keeps", lambda *_: False)


def server_keeps_nothing() -> None:
    from semel_server.service.kept_endings import KeptEndings

    _replace(KeptEndings, "keep", lambda *_: None)


def exit_does_not_wait() -> None:
    from semel._transport.recorder import Recorder

    _replace(Recorder, "_wait", lambda *_: None)


def only_atexit_waits() -> None:
    """A process that skips `atexit`, as a Celery worker does, ends at once."""
    from semel._transport import exits

    _replace(exits, "watch", lambda: None)


def claims_not_withdrawn() -> None:
    from semel._transport.recorder import Recorder

    _replace(Recorder, "withdraw", lambda *_: None)


def late_answers_dropped() -> None:
    from semel_server.gateway.proxy import Proxy

    make = Proxy.__init__
    _replace(Proxy, "__init__", lambda self, to, timeout, _: make(self, to, timeout, timeout))


def batch_claimed_at_once() -> None:
    from semel._api.consumer import Consumer

    make = Consumer.__init__

    def claim_at_once(self, *args, **options):
        make(self, *args, **options)
        _replace(self, "_in_turn", False)

    _replace(Consumer, "__init__", claim_at_once)


MUTANTS = {
    patch.__name__: Mutant(side, patch)
    for side, patch in [
        ("client", results_given_up),
        ("server", server_keeps_nothing),
        ("client", exit_does_not_wait),
        ("client", only_atexit_waits),
        ("client", claims_not_withdrawn),
        ("gateway", late_answers_dropped),
        ("client", batch_claimed_at_once),
    ]
}


def apply(side: str) -> None:
    """Patches this process, if the run has a mutant on that side."""
    if (name := os.environ.get("LEDGER_MUTANT")) and MUTANTS[name].side == side:
        MUTANTS[name].patch()


def _replace(owner: object, name: str, value: object) -> None:
    assert hasattr(owner, name), f"{owner} has no {name} to patch out"
    setattr(owner, name, value)
