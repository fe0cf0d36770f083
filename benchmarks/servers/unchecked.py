"""`semel` on Postgres without the check for lost writes: no proof, no mark and no witness."""

from typing import Any

from semel_server.__main__ import main
from semel_server.stores.base import Proof
from semel_server.stores.postgres import PostgresStore
from tests.support.losses import no_check_for_lost_writes

_commit = PostgresStore._commit


async def _unproved(store: PostgresStore, _: Proof | None, *call: Any) -> bytes:
    return await _commit(store, None, *call)


async def _no_mark(*_: object) -> None:
    return


if __name__ == "__main__":
    no_check_for_lost_writes()
    PostgresStore._commit = _unproved  # type: ignore[assignment]
    PostgresStore.mark = _no_mark  # type: ignore[assignment]
    PostgresStore.expect = lambda *_: None  # type: ignore[method-assign]
    main()
