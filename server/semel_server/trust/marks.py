"""Commit marks: the evidence by which a server knows what its store must hold."""

from collections.abc import Callable, Iterable

from semel_server.stores.base import Mark, Proof

# A writer is its generation, then this many random bits.
_RANDOM_BITS = 48


def generation_of(mark: Mark) -> int:
    return mark.writer >> _RANDOM_BITS


def first_kept_writer(generation: int) -> int:
    """The lowest writer whose marks a store must keep, once it has reached this generation.

    Every write quotes the generation, so their commits all came before this one began. That holds
    whatever the clocks did, which a rule by age could not promise.
    """
    return max(generation - 1, 0) << _RANDOM_BITS


class CommitMarks:
    """Gives each write a mark to leave, and the earlier marks that it must find in the store.

    Writes that overlap have different writers, so that they share no row. A write that has found
    some marks stands for them from then on: a store that holds its mark holds theirs.
    """

    def __init__(self, random_bytes: Callable[[int], bytes], held: Iterable[Mark] = ()) -> None:
        self._random_bytes = random_bytes
        self._own = set(held)
        self._read: set[Mark] = set()
        # The last mark of each writer that has no write in flight.
        self._idle: list[Mark] = []
        self._timeless_writer = self._draw()

    @property
    def held(self) -> list[Mark]:
        """The marks that prove every write that this server has acknowledged or read of."""
        return list(self._own | self._read)

    def next_mark(self, generation: int, now: int) -> Mark:
        """The mark for the next write, from an idle writer or a new one.

        If that write's fate stays unknown, the writer is never used again.
        """
        while self._idle:
            last = self._idle.pop()
            if generation_of(last) == generation:
                return Mark(last.writer, last.sequence + 1, now)
        return Mark(generation << _RANDOM_BITS | self._draw(), 1, now)

    def timeless_mark(self, generation: int) -> Mark:
        """The mark for a write whose loss changes no answer. No server holds it or reads it."""
        return Mark(generation << _RANDOM_BITS | self._timeless_writer, 1, 0)

    def committed(self, proof: Proof) -> None:
        self._own.difference_update(proof.held)
        self._read.difference_update(proof.held)
        self._own.add(proof.mark)
        self._idle.append(proof.mark)

    def unused(self, mark: Mark) -> None:
        """Free the writer of a mark for which the store answered, but wrote nothing."""
        if mark.at:
            self._idle.append(mark._replace(sequence=mark.sequence - 1))

    def read(self, latest: Iterable[Mark]) -> None:
        """Hold the store's latest marks, in place of those that were read before."""
        self._read = set(latest)

    def _draw(self) -> int:
        return int.from_bytes(self._random_bytes(_RANDOM_BITS // 8))
