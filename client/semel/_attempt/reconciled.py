"""`NOTHING_HAPPENED`, which a callback returns when it finds no earlier result."""

import enum
from typing import Final


class Reconciled(enum.Enum):
    NOTHING_HAPPENED = enum.auto()


NOTHING_HAPPENED: Final = Reconciled.NOTHING_HAPPENED
"""What `reconcile=` returns when the earlier attempt did not act."""
