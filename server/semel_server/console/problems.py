"""The pages that say why something could not be shown or done."""

from dataclasses import dataclass

from semel import errors
from semel_server.console.display import sentence

UNCONFIRMED = (
    "Semel did not answer, so this may or may not have been applied. Send it again: it cannot be"
    " applied twice."
)


@dataclass
class ErrorPage(Exception):
    """Raised by a page to show an explanation in its place."""

    status: int
    title: str
    text: str
    # The server's own words.
    detail: str = ""
    # Where to go on: a label and an address.
    way_on: tuple[str, str] = ("Go to the overview", "/")


def from_error(error: errors.SemelError) -> ErrorPage:
    said = sentence(str(error))
    if isinstance(error, errors.UnavailableError):
        text = (
            "The console could not get an answer from the server or its store, so it cannot say"
            " how any record stands. Try again in a moment. If this lasts, tell whoever runs Semel."
        )
        return ErrorPage(503, "Semel is not answering", text, str(error))
    if isinstance(error, errors.AuthError):
        return not_allowed(said)
    if isinstance(error, errors.UnknownNamespaceError):
        return ErrorPage(404, "There is no such namespace", said)
    if isinstance(error, errors.InvalidArgumentError):
        return ErrorPage(400, "Semel cannot use this request", said)
    return ErrorPage(409, "Semel refused this request", said)


def not_allowed(why: str) -> ErrorPage:
    return ErrorPage(403, "Your token does not allow this", why)


def stale_form(back: str) -> ErrorPage:
    text = "It is from an earlier session, or from another site. Nothing was changed."
    return ErrorPage(403, "This form is no longer valid", text, way_on=("Start again", back))


def nothing_selected(back: str) -> ErrorPage:
    text = "Tick the keys that you want to resolve. Open a flagged key to resolve it by itself."
    return ErrorPage(400, "No key is selected", text, way_on=("Back to the queue", back))


def broken_link() -> ErrorPage:
    text = "Part of the address or form is missing. Search for the key, and go on from its page."
    return ErrorPage(400, "This request is incomplete", text, way_on=("Search", "/search"))


def record_changed(address: str) -> ErrorPage:
    text = (
        "Something happened to it after you opened its page, so what you saw may no longer hold."
        " This request changed nothing. Look at it again before you decide."
    )
    return ErrorPage(409, "This record has changed", text, way_on=("Open the record", address))


def no_callers() -> ErrorPage:
    text = (
        "Anyone who reached this console could read and change every record, so it shows nothing."
        " Give the server callers, or start the console with --insecure."
    )
    return ErrorPage(503, "The server asks for no tokens", text)
