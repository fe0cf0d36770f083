"""Servers with a safeguard taken out: those of the fault run, and some that only a seed catches."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from msgspec.structs import replace

from semel_server.app import recovery
from semel_server.trust import clock, judge, losses
from semel_server.trust.state import CopyAccess
from tests.faults import mutants
from tests.simulation.memory import MemoryStore


def takes_up_any_skew(patch, _):
    """A server that missed a step of the clock and its return still corrects for it."""
    patch(clock, "_skew_fits", lambda *_: True)
    patch(clock, "_others_go_by", lambda *_: True)


def remembers_a_jumped_start(patch, _):
    """A server that started during one jump of the clock takes itself for new in the next."""
    first_clock, first_shown = clock._first_clock, {}

    def remembering(view):
        first_shown[view.reading.received] = view.reading.shown
        return first_clock(view)

    def began_during(own, jump, reading, limit):
        began_late = first_shown[own.first_read] > jump.seen_at - limit * 1e6
        return began_late and reading.shown >= jump.seen_at

    def review(own, view, limit):
        jump = view.shared.jump
        if (
            jump
            and not own.jump
            and own.accepted_at >= 0
            and began_during(own, jump, view.reading, limit)
        ):
            own = replace(own.shifted(-jump.lead), jump=jump)
        return clock.review_clock(own, view, limit)

    patch(clock, "_first_clock", remembering)
    patch(judge, "review_clock", review)


def no_write_back(patch, _):
    async def nothing(*_):
        return None

    patch(recovery, "write_back", nothing)


def believes_every_testimony(patch, _):
    patch(
        losses, "own_testimonies", lambda _, __, seen: seen.heard.testimonies if seen.heard else []
    )


def believes_every_copy(patch, _):
    patch(CopyAccess, "admits", lambda *_: True)


def no_wait_for_the_witness(patch, _):
    identify = judge._identify
    patch(judge, "_identify", lambda *it: replace(identify(*it), witness_due_at=0))


def always_alone(patch, _):
    follow = judge._follow_incarnation
    patch(judge, "_follow_incarnation", lambda *it: replace(follow(*it), settles_at=0))


MUTANTS = mutants.MUTANTS | {
    mutate.__name__: mutate
    for mutate in (
        takes_up_any_skew,
        remembers_a_jumped_start,
        no_write_back,
        believes_every_testimony,
        believes_every_copy,
        no_wait_for_the_witness,
        always_alone,
    )
}


@contextmanager
def mutated(name):
    """With no name, the servers are the real ones."""
    with ExitStack() as undo:
        if name:
            MUTANTS[name](lambda *it: undo.enter_context(mock.patch.object(*it)), MemoryStore)
        yield
