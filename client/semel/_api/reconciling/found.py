"""Turns what `find` returned into the result that the key's own callers would have stored."""

from collections.abc import Callable
from functools import partial
from typing import Any

from google.protobuf.message import Message

from semel import _json
from semel._api.reconciling.usable import result_of_message, usable_result
from semel._attempt import labels
from semel._attempt.declared import Declared, declared_for
from semel._attempt.doubt import Receipted, Unusable
from semel._attempt.lazy import lazy_part
from semel.errors import InvalidArgumentError, ResultOmittedError
from semel.model import Result
from semel.v1 import admin_pb2


def result_for(entry: admin_pb2.Entry, found: object) -> Result:
    """Returns the result to store for what `find` returned.

    Raises Unusable if no retry could use it.
    """
    if isinstance(found, Receipted):
        if found.is_stored:
            stored: Result = found.found
            return stored
        found = found.found
    # A lookup that misses often gives None or False, which says neither yes nor no.
    if found is None or found is False:
        raise Unusable(f"find returned {found}: return a result, or semel.NOTHING_HAPPENED")
    if lazy := lazy_part(found):
        raise Unusable(f"find returned a {lazy}, which is not a result")
    functions = [(each.name, each.codec) for each in _declared(entry, labels.RESULTS) if each.codec]
    try:
        if entry.http or labels.RPC in entry.record.labels:
            return usable_result(entry, _response(entry, found))
        if not functions:
            return usable_result(entry, found if isinstance(found, Result) else _as_json(found))
        name, codec = functions[0]
        result = found if isinstance(found, Result) else codec().encode_found(found)
        result = usable_result(entry, result)
        if not (result.failed or result.omitted):
            for name, codec in functions:  # noqa: B007 - the error below names the one that fails
                codec().decode(result)
    except InvalidArgumentError as error:
        raise Unusable(str(error)) from None
    except ResultOmittedError:  # Its message may quote the value.
        raise Unusable(
            f"the return annotation or results= of {name} cannot rebuild this "
            f"{type(found).__qualname__}"
        ) from None
    return result


def after_for(entry: admin_pb2.Entry, result: Result) -> Callable[[], Any] | None:
    """The call of `after=` that must come before the key is completed, if there is one."""
    if result.failed or labels.AFTER not in entry.record.labels:
        return None
    candidates = _declared(entry, labels.AFTER)
    if len(candidates) != 1:
        raise Unusable(
            "its after= must run first: settle it with client.reconciler, in a process that has "
            "imported its function or route"
        )
    after, codec = candidates[0].after, candidates[0].codec
    if after is None:  # A later version of the function has dropped it.
        return None
    try:
        return partial(after, codec().decode(result) if codec else result)
    except ResultOmittedError:
        raise Unusable("its after= needs the result, which cannot be rebuilt") from None


def _declared(entry: admin_pb2.Entry, label: str) -> list[Declared]:
    """The decorated function that the record's label names, as a list.

    If none has that name, as after a rename, returns all of the operation's functions.
    """
    every = declared_for(entry.namespace, entry.operation)
    name = entry.record.labels.get(label)
    if name is None:
        return every
    named = [each for each in every if each.name == name]
    return named or [each for each in every if each.after or label != labels.AFTER]


def _response(entry: admin_pb2.Entry, found: object) -> Result:
    if isinstance(found, Result):
        return found
    if entry.http:
        raise Unusable(
            "its callers get an HTTP response: return one, as in "
            "semel.Result.from_json(body, code=201)"
        )
    if not isinstance(found, Message):
        raise Unusable("its callers get a gRPC response: return the method's response message")
    return result_of_message(found)


def _as_json(found: object) -> Result:
    try:
        return Result(body=_json.encode(found))
    except Exception:
        raise Unusable(f"a {type(found).__qualname__} cannot be stored as JSON") from None
