"""The limits of a Claim's labels. The client checks them before it sends, and the server again."""

import re
from collections.abc import Mapping

from semel import limits

_NAME = re.compile(rf"[A-Za-z0-9_.-]{{1,{limits.LABEL_NAME_CHARACTERS}}}")
# Control characters, and the halves of characters that UTF-8 cannot hold.
NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def problem_with(labels: Mapping[str, str]) -> str | None:
    """Says which limit the labels break. It quotes no label, since errors end up in logs."""
    if not isinstance(labels, Mapping):
        return f"labels must map names to strings, and cannot be a {type(labels).__name__}"
    helpers = 0
    for name, value in labels.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            return (
                f"a label's name must be 1 to {limits.LABEL_NAME_CHARACTERS} of A-Z, a-z, 0-9,"
                ' "_", "-" and "."'
            )
        if not isinstance(value, str):
            return f"a label's value must be a str, not {type(value).__name__}"
        if len(value) > limits.LABEL_VALUE_CHARACTERS:
            return (
                f"a label's value must be at most {limits.LABEL_VALUE_CHARACTERS} characters,"
                f" not {len(value)}"
            )
        if NOT_TEXT.search(value):
            return "a label's value must have no control characters, such as NUL or a line break"
        helpers += name.startswith(limits.HELPER_LABELS)
    if len(labels) - helpers > limits.LABELS:
        return f"there may be {limits.LABELS} labels at most, not {len(labels) - helpers}"
    if helpers > limits.LABELS:
        return f'{limits.LABELS} labels at most may start with "{limits.HELPER_LABELS}"'
    return None
