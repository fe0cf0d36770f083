"""The gateway's `labels`: fixed text, or "{/pointer}" or "{Header}" to read from each request."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from semel._for_server import labels as rules
from semel._for_server.http import Refusal, document_of, member, request_of
from semel.asgi import Scope
from semel.fingerprint import parse_pointers
from semel_server.gateway.setting_types import check_token

# With this, a record shows the Semel-Downstream-Key that its request was sent with.
OWN_LABELS = {rules.STEP: rules.GATEWAY_STEP}


class LabelTable:
    """Computes a request's labels from a route's `labels` table.

    What a client sent is cut to fit, so a label never fails a request.
    """

    def __init__(self, table: Mapping[str, str]) -> None:
        """Raises ValueError for a table that is past the limits of labels."""
        self._fixed = OWN_LABELS | rules.checked(table)
        self._headers: dict[str, str] = {}
        self._pointers: dict[str, tuple[str, ...]] = {}
        for name, text in table.items():
            if text.startswith("{") and text.endswith("}"):
                del self._fixed[name]
                if (source := text[1:-1].strip()).startswith("/"):
                    self._pointers[name] = parse_pointers([source])[0]
                else:
                    self._headers[name] = check_token(source).lower()
        if {"authorization", "cookie", "proxy-authorization"} & {*self._headers.values()}:
            raise ValueError("a label is stored, so it must not hold a credential")

    def values(self, header: Callable[[str], Any], document: Callable[[], Any]) -> dict[str, str]:
        """The labels of one request.

        `header` takes a name in lower case, and `document` gives the body as JSON.
        """
        found = {name: header(source) for name, source in self._headers.items()}
        if self._pointers:
            body = document()
            found |= {name: member(body, steps) for name, steps in self._pointers.items()}
        return self._fixed | {
            name: rules.fitted(value if isinstance(value, str) else json.dumps(value))
            for name, value in found.items()
            if isinstance(value, str | int | float)
        }

    def of_request(self, scope: Scope, body: bytes) -> dict[str, str]:
        request = request_of(scope, scope)

        def document() -> object:
            with suppress(Refusal):
                return document_of(request, body)
            return None

        return self.values(request.header, document)
