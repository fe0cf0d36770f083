"""Remembers where each namespace's keys are, so that they are never left behind by accident."""

from collections.abc import Iterable, Mapping
from hashlib import sha256

from semel_server.core.errors import ConfigError, StoreError
from semel_server.engine.store_link import StoreLink
from semel_server.service.routes import KeySpace, Route

# The prefix of the notes, VIEW + "REGION/NAMESPACE", that hold what another region said.
VIEW = "view/"
# The prefix of the note, in the main store, that says where a namespace's keys are.
_KEYS = "keys/"
# The same in a namespace's own store, which is all that a server has while the main one is down.
_SERVED = "served/"


async def record_key_spaces(link: StoreLink, routes: Iterable[Route], confirmations: str) -> None:
    """Note each key space in the main store. A change needs the operator's confirmation."""
    confirmed = {code.strip() for code in confirmations.split(",")}
    routes = list(routes)
    while changed := [route for route in routes if _noted(link, route) != route.key_space]:
        moved = [route for route in changed if has_moved(link, route)]
        codes = [_code(link, route) for route in moved]
        if not confirmed.issuperset(codes):
            moves = "; ".join(
                f"namespace {route.policy.namespace} was kept in {link.notes[_note(route)]} and"
                f" would now be kept in {route.key_space}"
                for route in moved
            )
            raise ConfigError(
                f"{moves}. With its home or store changed, keys already used would run again."
                f" To go ahead, start with --confirm-move {','.join(codes)}"
            )
        await link.put_note(_note(changed[0]), str(changed[0].key_space))
    for route in routes:
        if route.engine.link is not link and not was_served_here(link, route):
            await route.engine.link.put_note(_SERVED + route.policy.namespace, str(route.key_space))


def was_served_here(main: StoreLink, route: Route) -> bool:
    """Whether a namespace has a store of its own, and has been confirmed in that store before."""
    link = route.engine.link
    noted = link.notes.get(_SERVED + route.policy.namespace)
    return link is not main and noted == str(route.key_space)


def notes_for_new_identity(notes: Mapping[str, str], old: str, new: str) -> dict[str, str]:
    """The notes to change when a store gets a new identity.

    A clone's keys stay in it, and no region has agreed to anything about it.
    """
    before, after = str(KeySpace(False, old)), str(KeySpace(False, new))
    kept = {name: after for name in notes if name.startswith(_KEYS) and notes[name] == before}
    return kept | {name: "" for name in notes if name.startswith(VIEW)}


async def may_be_decided_here(link: StoreLink, namespaces: list[str]) -> list[bool]:
    """For each namespace that this server lacks, whether other replicas may be deciding it.

    A replica notes its key spaces before it asks other regions, and this reads them afresh. So of
    two regions that take a namespace on at once, one at least hears of the other.
    """
    try:
        await link.refresh()
    except StoreError:
        return [True] * len(namespaces)
    notes = [link.notes.get(_KEYS + name) for name in namespaces]
    return [note is not None and not KeySpace.from_note(note).remote for note in notes]


def has_moved(link: StoreLink, route: Route) -> bool:
    """Whether the main store says that the namespace is somewhere else than this route leads."""
    return _noted(link, route) not in (None, route.key_space)


def _noted(link: StoreLink, route: Route) -> KeySpace | None:
    note = link.notes.get(_note(route))
    return None if note is None else KeySpace.from_note(note)


def _note(route: Route) -> str:
    return _KEYS + route.policy.namespace


def _code(link: StoreLink, route: Route) -> str:
    """The `--confirm-move` code for one move. A flag that is left in place confirms no other."""
    move = f"{link.notes[_note(route)]} to {route.key_space}"
    return f"{route.policy.namespace}:{sha256(move.encode()).hexdigest()[:8]}"
