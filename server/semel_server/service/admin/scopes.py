"""Finds an operation or an account in a scope, which clients write as OPERATION:ACCOUNT."""

from collections.abc import Callable
from urllib.parse import unquote

from semel._for_server import spellings
from semel_server.core import limits
from semel_server.service.fields import text


def split_scope(scope: str) -> tuple[str, str]:
    operation, _, account = scope.partition(":")
    return unquote(operation), account


def belongs_to(account: str) -> Callable[[str], bool]:
    """Return a function that tests whether a scope is this account's.

    A decorator stores an account as it is, and the middleware escapes it.
    """
    text("account", account, 1, limits.SCOPE_CHARACTERS)
    spelled = spellings(account)
    return lambda scope: scope.partition(":")[2] in spelled


def accounts_in(account: str, scope: str) -> set[str]:
    """What may follow the operation in a matching record's scope. Empty if anything may."""
    return spellings(account) if account else {split_scope(scope)[1]} - {""}
