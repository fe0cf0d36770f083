"""Opens a store without a server, and carries out an operator's `semel recover` decision."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from semel_server.config import Config
from semel_server.core.errors import StoreError
from semel_server.core.machine import THIS_MACHINE
from semel_server.core.timings import Timings
from semel_server.engine.write_back import WrittenBack, write_back
from semel_server.service.regions.moves import notes_for_new_identity
from semel_server.stores import store_for
from semel_server.stores.sealed import Keyring, SealedFront, sealed
from semel_server.trust import recovery
from semel_server.trust.notes import Finding, LossKind
from semel_server.trust.observe import Lookout
from semel_server.trust.recovery import Choice, is_served_elsewhere

_WITHOUT_REDIS = "If Redis is gone for good, add --without-redis, and those keys may run again"


class RecoveryError(Exception):
    """The decision was not carried out. The message follows the store's name."""


class NothingToAcceptError(RecoveryError):
    pass


class OperatorDecision(NamedTuple):
    """What an operator told `semel recover` to do, with their name and reason."""

    choice: Choice
    who: str
    reason: str
    # The loss may be accepted although no copies can be written back.
    without_redis: bool = False


@asynccontextmanager
async def reach(
    config: Config, url: str, timings: Timings, *, unsealing: bool = False
) -> AsyncIterator[Lookout]:
    """Connect to a store and its Redis witness, and yield a `Lookout` on them.

    The store is not opened, so nothing is created or migrated.
    """
    async with AsyncExitStack() as stack:
        store, front, keyring = store_for(url, timings), None, Keyring(config.encryption_keys)
        stack.push_async_callback(store.close)
        if config.redis:
            front = SealedFront(config.redis, timings, keyring)
            stack.push_async_callback(front.close)
            await front.open()
        # Only a write-back reads or writes records.
        store = sealed(store, keyring) if unsealing and front else store
        yield Lookout(store, url, front, timings, THIS_MACHINE)


async def decide(lookout: Lookout, decision: OperatorDecision) -> WrittenBack | None:
    """Carry out the operator's decision, or raise RecoveryError.

    Returns what was written back from Redis, if the decision and the settings call for that.
    """
    choice, who, reason, _ = decision
    finding, clock, _ = await recovery.inspect(lookout)
    await lookout.store.open()  # a backup may be older than the schema
    written = None
    if choice is Choice.AS_NEW_STORE:
        await recovery.make_new_store(lookout, who, reason, notes_for_new_identity)
    elif choice is Choice.ACCEPT_LOSS and finding:
        if not decision.without_redis:
            written = await _write_back(lookout, finding, who)
        await recovery.accept_loss(lookout.store, finding, who, reason)
    elif choice is Choice.ACCEPT_CLOCK and clock.summary:
        await recovery.accept_clock(lookout.store, clock, who, reason)
    else:
        raise NothingToAcceptError(f"has nothing for --{choice} to accept")
    return written


async def _write_back(lookout: Lookout, finding: Finding, who: str) -> WrittenBack | None:
    """Restore lost results from their copies in Redis, if that is safe."""
    if lookout.witness is None:
        if finding.copies or finding.branch:
            raise RecoveryError(
                "has copies in Redis that may hold lost results. Give recover the servers'"
                f" --redis. {_WITHOUT_REDIS}"
            )
        return None
    try:
        if finding.kind is not LossKind.LOST_WRITES and await is_served_elsewhere(lookout, finding):
            raise RecoveryError(
                "lacks the writes of a store that servers are still using. If this is a clone or"
                " another deployment, use --as-new-store. Otherwise stop those servers first"
            )
        return await write_back(lookout, lookout.witness.front, finding, who)
    except StoreError as error:
        raise RecoveryError(
            f"still refuses grants, because the results in Redis could not all be written back:"
            f" {error}. Run this again. {_WITHOUT_REDIS}"
        ) from None
