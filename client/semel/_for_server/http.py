"""The HTTP rules that the gateway and the console share with the middleware. Needs `[http]`."""

from semel._frameworks.asgi import VERDICT
from semel._frameworks.starlette import Message
from semel._middleware.accounts import Account
from semel._middleware.http.codings import Undecodable, decode
from semel._middleware.http.response import problem_document
from semel._middleware.options import Timings as MiddlewareTimings
from semel._middleware.refusals import Problem, Refusal

__all__ = [
    "VERDICT",
    "Account",
    "Message",
    "MiddlewareTimings",
    "Problem",
    "Refusal",
    "Undecodable",
    "decode",
    "problem_document",
]
