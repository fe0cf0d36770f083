"""Keeps the body of a DRF request that may have a key.

DRF's session authentication, and any permission that looks at `request.data`, use up the body
before a handler's decorator runs, and keep no copy. So importing this module wraps
`APIView.initial`, to have Django read such a body into memory first.
"""

from contextlib import suppress
from functools import wraps
from typing import Any

from django.core.exceptions import RequestDataTooBig
from django.http import RawPostDataException, UnreadablePostError
from rest_framework.views import APIView

from semel._supported import require

require("django")
require("drf")

# For each key's header, as META names it, the largest `max_body`. None is for a key in the body.
_limits: dict[str | None, int] = {}
_initial = APIView.initial


def keep_bodies(key_header: str | None, max_body: int) -> None:
    name = key_header and "HTTP_" + key_header.upper().replace("-", "_")
    _limits[name] = max(max_body, _limits.get(name, 0))


@wraps(_initial)
def _initial_with_body(view: APIView, request: Any, *args: Any, **kwargs: Any) -> None:
    meta = request.META
    limits = [limit for name, limit in _limits.items() if name is None or name in meta]
    # The adapter meets each of these errors again, and answers it.
    with suppress(ValueError, RequestDataTooBig, RawPostDataException, UnreadablePostError):
        if limits and 0 < int(meta.get("CONTENT_LENGTH") or 0) <= max(limits):
            _ = request._request.body
    _initial(view, request, *args, **kwargs)


APIView.initial = _initial_with_body  # type: ignore[method-assign, assignment]
