"""Fills the correction form from a stored result, and applies the form's edits to it."""

from dataclasses import replace

from semel._for_server import corrected_headers
from semel.v1.admin_pb2 import Entry
from semel.v1.idempotency_pb2 import Header, Result
from semel_server.console import payloads
from semel_server.console.pages.answers import FormAnswers, usable

# These describe the bytes of one body, and would be false of another.
_OF_THE_BYTES = {"content-length", "content-encoding", "content-digest", "etag", "semel-repairs-1"}


def as_form(stored: Result, operator: str) -> FormAnswers:
    """Fill a form from a stored result.

    A body that is not text is left blank. It is kept unless another is typed.
    """
    shown = [it for it in stored.headers if it.name.lower() not in _OF_THE_BYTES]
    text = payloads.uncompressed(stored).body.decode(errors="replace")
    is_text = "\0" not in text and "\ufffd" not in text
    return FormAnswers(
        operator=operator,
        finding="omitted" if stored.omitted else "result",
        code=str(stored.code or ""),
        headers="\n".join(f"{it.name}: {it.value}" for it in shown),
        body=text.replace("\r\n", "\n").replace("\r", "\n") if is_text else "",
        failed="on" if stored.failed else "",
    )


def corrected(entry: Entry, typed: FormAnswers) -> Result:
    """The stored result with the edits applied. What was not edited keeps its bytes."""
    stored = entry.record.result
    result = _edited(stored, typed)
    if entry.http:  # Its form does not ask, since the status says.
        result.failed = stored.failed and result.code == stored.code
    untouched = (result.body, list(result.headers)) == (stored.body, list(stored.headers))
    if untouched and result.failed == stored.failed and result.code == stored.code:
        return result
    checked = usable(entry, payloads.uncompressed(result))
    if not untouched:
        return checked
    result.failed = checked.failed
    return result


def _edited(stored: Result, typed: FormAnswers) -> Result:
    shown = as_form(stored, "")
    old_body = payloads.uncompressed(stored).body
    if b"\r\n" in old_body and old_body.count(b"\r\n") == old_body.count(b"\n"):
        result = replace(typed, body=typed.body.replace("\n", "\r\n")).result()
    else:
        result = typed.result()
    if result.omitted:
        return result
    same_body = typed.body == shown.body and not stored.omitted
    headers = list(stored.headers)
    if typed.headers != shown.headers:
        retyped = {it.name.lower() for it in result.headers}
        hidden = _OF_THE_BYTES - retyped
        headers = [*result.headers, *(it for it in headers if it.name.lower() in hidden)]
    if not same_body:
        stale = _OF_THE_BYTES - {"semel-repairs-1"} - {it.name.lower() for it in result.headers}
        headers = [it for it in headers if it.name.lower() not in stale]
    body = stored.body if same_body else result.body
    pairs = corrected_headers(
        [(it.name, it.value) for it in headers], old_body, body, result.failed
    )
    headers = [Header(name=name, value=value) for name, value in pairs]
    return Result(code=result.code, headers=headers, body=body, failed=result.failed)
