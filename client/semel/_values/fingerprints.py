"""The pair of digests by which a retry is told from a different request."""

from typing import NamedTuple


class Fingerprints(NamedTuple):
    """A request's basic and strict fingerprints. Both are stored, in records and in receipts."""

    basic: str
    """The digest by the rule of format version 1, which every stored record and client has."""
    strict: str = ""
    """The digest by the rule that tells more requests apart. Empty where there is no such rule."""
    earlier_strict: str = ""
    """What release 0.2 stored as this request's strict fingerprint, if that was another value."""

    def matches(self, other: "Fingerprints") -> bool:
        """Whether these stored fingerprints match those of the request `other`."""
        if self.strict and other.strict:
            return self.strict in (other.strict, other.earlier_strict)
        return self.basic == other.basic
