"""Frees the space of expired records. Expiry itself is judged on reading, and needs no reaper."""

import contextlib
import logging

from semel_server.core import codec, rules
from semel_server.core.errors import StoreError
from semel_server.core.limits import FOREVER, SECOND
from semel_server.core.observer import Observer
from semel_server.engine.decider import write_of
from semel_server.engine.store_link import StoreLink
from semel_server.stores.base import Write

log = logging.getLogger(__name__)

ROWS_PER_PASS = 1000


async def reap_forever(link: StoreLink, observer: Observer) -> None:
    while True:
        rest = link.timings.reaper_rest * (0.5 + link.machine.random_fraction())
        await link.timers.reaper.sleep(rest)
        with contextlib.suppress(StoreError):
            while await reap(link, observer):
                pass


async def reap(link: StoreLink, observer: Observer) -> bool:
    """Make one bounded pass, changing only the versions that it read. True if more is due."""
    now, rows, cut = await link.due(ROWS_PER_PASS)
    if link.view.refusal:
        return False
    writes = []
    oldest = now
    for record_id, (version, body) in sorted(rows.items()):
        record = codec.decode_record(record_id, body)
        if record is None:
            # Deleting it could free a key that is still in use, so it is set aside.
            log.error("corrupt_record", extra={"store": link.name, "id": record_id.hex()})
            writes.append(Write(record_id, version, body, FOREVER, False))
            continue
        if rules.reap_at(record) > now:
            continue  # the store chose it by a clock that is ahead
        oldest = min(oldest, rules.reap_at(record))
        remains = rules.as_of(record, now)
        if remains is None:
            writes.append(Write(record_id, version, None, 0, False))
        else:
            writes.append(write_of(record_id, version, remains))
    lost = (await link.write(writes, now, losable=True))[1] if writes else set()
    reaped = len(writes) - len(lost)
    observer.reaped(link.name, reaped, (now - oldest) / SECOND)
    # Having lost every row, this server is only following another one.
    return reaped > 0 and (cut or len(rows) == ROWS_PER_PASS)
