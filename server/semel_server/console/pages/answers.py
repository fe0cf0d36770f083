"""What someone has typed into a form that changes records."""

import re
from dataclasses import asdict, dataclass, fields
from typing import Self

from semel.errors import InvalidArgumentError
from semel.v1.idempotency_pb2 import Result
from semel_server import wording
from semel_server.console import payloads
from semel_server.console.visit import Visit

# These describe the bytes of one body, and would be false of its correction.
_OF_THE_OLD_BODY = {
    "content-length",
    "content-encoding",
    "content-digest",
    "etag",
    "semel-repairs-1",
}


@dataclass
class Answers:
    """A form's fields, as text. The confirmation carries them on, so nothing is typed twice."""

    reason: str = ""
    operator: str = ""
    # "not-run", "result" or "omitted".
    finding: str = ""
    code: str = ""
    headers: str = ""
    body: str = ""
    failed: str = ""

    @classmethod
    def typed(cls, visit: Visit) -> Self:
        # A browser sends every line break as CR LF, whatever was typed.
        answers = cls(**{it.name: visit[it.name].replace("\r\n", "\n") for it in fields(cls)})
        answers.reason = " ".join(answers.reason.split())
        visit.session.operator = answers.operator
        return answers

    @classmethod
    def correcting(cls, stored: Result, operator: str) -> Self:
        """The stored result to edit. A body that a form would alter is left for retyping."""
        result = payloads.uncompressed(stored)
        text = result.body.decode(errors="replace")
        kept = [it for it in result.headers if it.name.lower() not in _OF_THE_OLD_BODY]
        return cls(
            operator=operator,
            finding="result",
            code=str(result.code or ""),
            headers="\n".join(f"{it.name}: {it.value}" for it in kept),
            body="" if re.search("[\0\r\ufffd]", text) else text,
            failed="on" if result.failed else "",
        )

    @property
    def carried(self) -> dict[str, str]:
        return asdict(self)

    def result(self) -> Result:
        code = self.code.strip() or "0"
        if not re.fullmatch("-?[0-9]{1,9}", code):
            raise InvalidArgumentError("the code must be a whole number, such as 201")
        result = Result(code=int(code), failed=bool(self.failed), omitted=self.finding == "omitted")
        if not result.omitted:
            result.body = self.body.encode()
            try:
                result.headers.extend(wording.headers(filter(str.strip, self.headers.split("\n"))))
            except ValueError as error:
                raise InvalidArgumentError(f"each header {error}") from None
        return result
