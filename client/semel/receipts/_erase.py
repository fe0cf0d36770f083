"""Takes the results out of receipts. The rows stay, so their work never runs again."""

from collections.abc import Callable

from semel._attempt.accounts import spellings
from semel._values.keys import Key, key_text
from semel.errors import InvalidArgumentError
from semel.model import Result
from semel.receipts import _format
from semel.receipts._database import Database, Row
from semel.receipts._receipt import receipt_id

_BATCH = 100  # Each result may take 1 MiB.


async def erase(
    database: Database, namespace: str, account: Key | None, scope: str | None, key: Key | None
) -> int:
    namespace = namespace or "default"
    if scope is None and account is not None and key is None:
        return await _of_account(database, namespace, key_text("account", account))
    if scope is None or account is not None:
        raise InvalidArgumentError("give account=, or scope= with or without key=")
    if key is None:
        named = {"namespace": namespace, "scope": scope}
        return await _of_scopes(database, "of_scope", named, lambda found: found == scope)
    row_id = receipt_id(namespace, scope, key_text("key", key))
    async with database.transaction():
        row = await database.first("read", {"id": row_id})
        return 0 if row is None else await _omit(database, row_id, row[1:])


async def _of_account(database: Database, namespace: str, account: str) -> int:
    if not account:
        raise InvalidArgumentError("account must not be empty")
    names = spellings(account)
    tails = [":" + name for name in names] * 3
    named = dict(zip(("first", "second", "third"), tails, strict=False)) | {"namespace": namespace}
    return await _of_scopes(
        database, "of_account", named, lambda scope: scope.partition(":")[2] in names
    )


async def _of_scopes(
    database: Database, query: str, named: dict[str, str], is_meant: Callable[[str], bool]
) -> int:
    total, after = 0, b""
    while True:
        async with database.transaction():
            rows = await database.query(query, {**named, "after": after, "limit": _BATCH})
            for row in rows:
                after = bytes(row[0])
                # MySQL's comparison ignores trailing spaces.
                if is_meant(row[1]):
                    total += await _omit(database, after, row[2:])
        if len(rows) < _BATCH:
            return total


async def _omit(database: Database, row_id: bytes, version_and_result: Row) -> int:
    """Returns 1 if the row had something to erase."""
    fingerprints, result = _format.decode("", *version_and_result)
    if result is None:
        return 0
    erased = Result(result.code, failed=result.failed, omitted=True)
    if result == erased:
        return 0
    encoded = _format.encode(erased, fingerprints.strict)
    await database.query("replace_result", {"id": row_id, "result": encoded})
    return 1
