"""What someone has typed into a form that changes records."""

import re
from dataclasses import asdict, dataclass, fields
from typing import Self

from semel._for_server import read_result, result_message, usable_result
from semel.errors import InvalidArgumentError
from semel.v1.admin_pb2 import Entry
from semel.v1.idempotency_pb2 import Result
from semel_server import wording
from semel_server.console.visit import Visit


@dataclass
class FormAnswers:
    """The fields of a form that changes records, as text.

    The confirmation page carries them on, so nothing is typed twice.
    """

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
        answers.operator = " ".join(answers.operator.split())
        visit.session.operator = answers.operator
        return answers

    def require_name(self, visit: Visit) -> None:
        """Require the operator's name if the server has no callers, since nothing else gives it."""
        if not (self.operator or visit.viewer.authenticated):
            raise InvalidArgumentError("give your name, so that the history says who decided")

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


def usable(entry: Entry, result: Result) -> Result:
    """The result to store. Raises InvalidArgumentError if no retry of this key could read it."""
    checked: Result = result_message(usable_result(entry, read_result(result)))
    return checked
