"""The pair of digests by which a retry is told from a different request."""

from typing import NamedTuple


class Fingerprints(NamedTuple):
    """What every helper hands to its attempt. Both are stored, in records and in receipts."""

    basic: str
    """By the rule of format version 1, which every stored record and every client has."""
    strict: str = ""
    """By the rule that tells more requests apart. Empty where there is no such rule."""

    def matches(self, other: "Fingerprints") -> bool:
        if self.strict and other.strict:
            return self.strict == other.strict
        return self.basic == other.basic
