"""The client's private code that `semel_server` may use. It imports no other private module.

This is no public API: both packages ship in one distribution, and change together.
"""

from semel._attempt.accounts import spellings
from semel._transport.endpoint import Endpoint, error_from_rpc, error_from_status
from semel._transport.labels import problem_with as problem_with_labels
from semel._values.keys import downstream_key

__all__ = [
    "Endpoint",
    "downstream_key",
    "error_from_rpc",
    "error_from_status",
    "problem_with_labels",
    "spellings",
]
