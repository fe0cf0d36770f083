"""The marks by which a server knows its own acknowledged writes."""

import secrets
from collections.abc import Iterable

from semel_server.stores.base import Mark, Proof

# A writer is its generation, then this many random bits.
_RANDOM_BITS = 48


def first_kept_writer(generation: int) -> int:
    """A store that has reached a generation need not keep the marks of writers below this.

    Every write quotes the generation, so their commits all came before this one began. That holds
    whatever the clocks did, which a rule by age could not promise.
    """
    return max(generation - 1, 0) << _RANDOM_BITS


class Trail:
    """Gives each of `StoreLink`'s writes a mark to leave, and the earlier marks to prove.

    Writes that overlap have different writers, so that they share no row. A write that has proved
    some marks stands for them from then on: a store that holds its mark holds theirs.
    """

    def __init__(self, held: Iterable[Mark] = ()) -> None:
        self._latest = {mark.writer: mark for mark in held}
        # The last mark of each writer that has no write in flight.
        self._idle: list[Mark] = []

    @property
    def marks(self) -> list[Mark]:
        """A store that holds these has every write that this server acknowledged."""
        return list(self._latest.values())

    def next_mark(self, generation: int, now: int) -> Mark:
        """Takes a writer. If its write's fate stays unknown, the writer is never used again."""
        while self._idle:
            writer, sequence, _ = self._idle.pop()
            if writer >> _RANDOM_BITS == generation:
                return Mark(writer, sequence + 1, now)
        return Mark(generation << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS), 1, now)

    def committed(self, proof: Proof) -> None:
        for mark in proof.held:
            if self._latest.get(mark.writer) is mark:
                del self._latest[mark.writer]
        self._latest[proof.mark.writer] = proof.mark
        self._idle.append(proof.mark)

    def unused(self, mark: Mark) -> None:
        """The store answered, and wrote nothing."""
        self._idle.append(mark._replace(sequence=mark.sequence - 1))
