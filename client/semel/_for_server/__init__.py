"""Re-exports the client's private code that `semel_server` may use.

The server imports no other private module of the client.

This is no public API: both packages ship in one distribution, and change together.
"""

from semel._api.reconciling.loop import Finding
from semel._api.reconciling.usable import result_of_message, usable_result
from semel._attempt import labels
from semel._attempt.accounts import spellings
from semel._attempt.doubt import NotKnown, Unusable
from semel._transport.endpoint import Endpoint, error_from_rpc, error_from_status
from semel._transport.labels import problem_with as problem_with_labels
from semel._transport.wire import read_result, result_message
from semel._values.corrections import corrected_headers
from semel._values.keys import downstream_key

__all__ = [
    "Endpoint",
    "Finding",
    "NotKnown",
    "Unusable",
    "corrected_headers",
    "downstream_key",
    "error_from_rpc",
    "error_from_status",
    "labels",
    "problem_with_labels",
    "read_result",
    "result_message",
    "result_of_message",
    "spellings",
    "usable_result",
]
