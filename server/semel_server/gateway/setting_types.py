"""The kinds of value that the gateway's settings take, and how each is read from text."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from semel_server.config.spans import parse_span
from semel_server.core.limits import DAY, SECOND


def _seconds(text: object) -> float:
    return parse_span(text) / SECOND


def _items(text: object) -> object:
    return text.replace(",", " ").split() if isinstance(text, str) else text


def check_token(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", text):
        raise ValueError(f"must be a name of letters, digits, '-' and '_', not {text!r}")
    return text


Commas = BeforeValidator(_items)
Seconds = Annotated[float, BeforeValidator(_seconds)]
Timeout = Annotated[Seconds, Field(gt=0, le=DAY / SECOND)]
Text = Annotated[str, Field(min_length=1)]
Token = Annotated[str, AfterValidator(check_token)]
