"""Remembers where each namespace's keys are, so that they are never left behind by accident."""

from collections.abc import Mapping, Sequence
from hashlib import sha256

from semel_server.core.errors import ConfigError, StoreError
from semel_server.engine.store_link import StoreLink
from semel_server.service.routes import KeySpace, Route

# The prefix of the notes, VIEW + "REGION/NAMESPACE", that hold what another region said.
VIEW = "view/"
# The prefix of the note, in the main store, that says where a namespace's keys are.
KEYS = "keys/"
# The same in a namespace's own store, which is all that a server has while the main one is down.
_SERVED = "served/"


async def record_key_spaces(link: StoreLink, routes: Sequence[Route], confirmations: str) -> None:
    """Note in the main store each key space that is known. A change needs to be confirmed."""
    confirmed = {code.strip() for code in confirmations.split(",")}
    spaces: dict[str, KeySpace] = {}
    for route in routes:
        for number in range(len(route.shards)):
            spaces |= _key_spaces(route, number)
    while changed := [name for name in spaces if _noted(link.notes, name) != spaces[name]]:
        for route in routes:
            if not route.remote:
                require_same_count(link.notes, route.policy.namespace, len(route.shards))
        moved = {name: was for name in changed if (was := _noted(link.notes, name))}
        codes = [_code(name, was, spaces[name]) for name, was in moved.items()]
        if not confirmed.issuperset(codes):
            moves = "; ".join(
                f"{'shard' if '/' in name else 'namespace'} {name} was kept in {was} and would now"
                f" be kept in {spaces[name]}"
                for name, was in moved.items()
            )
            raise ConfigError(
                f"{moves}. With its home or store changed, keys already used would run again."
                f" To go ahead, start with --confirm-move {','.join(codes)}"
            )
        await link.put_note(KEYS + changed[0], str(spaces[changed[0]]))
    for route in routes:
        for own in route.links:
            if own is not link and own.up and not was_served_here(link, route, own):
                served = str(KeySpace.of_store(own.identity))
                await own.put_note(_SERVED + route.policy.namespace, served)


def require_same_count(notes: Mapping[str, str], namespace: str, count: int) -> None:
    """Raise ConfigError if the main store's notes give the namespace another number of shards."""
    if (before := noted_count(notes, namespace)) not in (None, count):
        raise ConfigError(
            f"namespaces.{namespace}.shards: the namespace was made with {before}, not {count}, so"
            " keys already used would run again. To change the count, run `semel retire --namespace"
            f" {namespace}` and `semel export --namespace {namespace}` with the old settings, then"
            " `semel import` with the new ones"
        )


def noted_count(notes: Mapping[str, str], namespace: str) -> int | None:
    """How many shards the main store says that a namespace has, if it is kept in this region."""
    noted = _noted(notes, namespace)
    return None if noted is None or noted.kind == KeySpace.REGION else noted.shards


def notes_for_stores(namespace: str, identities: Sequence[str]) -> dict[str, str]:
    """The main store's notes for a namespace that is kept in these stores. Set them in order."""
    spaces = [str(KeySpace.of_store(identity)) for identity in identities]
    if len(spaces) == 1:
        return {KEYS + namespace: spaces[0]}
    shards = {f"{KEYS}{namespace}/{n}of{len(spaces)}": space for n, space in enumerate(spaces)}
    return shards | {KEYS + namespace: str(KeySpace(KeySpace.SHARDS, str(len(spaces))))}


def was_served_here(main: StoreLink, route: Route, link: StoreLink) -> bool:
    """Whether `link` is a store of the namespace's own, in which it has been confirmed before."""
    noted = link.notes.get(_SERVED + route.policy.namespace)
    return link is not main and noted == str(KeySpace.of_store(link.identity))


def notes_for_new_identity(notes: Mapping[str, str], old: str, new: str) -> dict[str, str]:
    """The notes to change when a store gets a new identity.

    A clone's keys stay in it, and no region has agreed to anything about it.
    """
    before, after = str(KeySpace.of_store(old)), str(KeySpace.of_store(new))
    kept = {name: after for name in notes if name.startswith(KEYS) and notes[name] == before}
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
    return [noted_count(link.notes, name) is not None for name in namespaces]


def has_moved(link: StoreLink, route: Route, number: int) -> bool:
    """Whether the main store says that a shard's keys are somewhere else than the route leads."""
    spaces = _key_spaces(route, number)
    return any(_noted(link.notes, name) not in (None, space) for name, space in spaces.items())


def _key_spaces(route: Route, number: int) -> dict[str, KeySpace]:
    """Where a route has one shard's keys, by names such as "events" and "events/3of16".

    It is empty while that shard's store has never answered.
    """
    name, count = route.policy.namespace, len(route.shards)
    identity = route.shards[number].engine.link.identity
    if not identity:
        return {}
    if route.remote:
        return {name: KeySpace(KeySpace.REGION, route.remote)}
    store = KeySpace.of_store(identity)
    if count == 1:
        return {name: store}
    return {name: KeySpace(KeySpace.SHARDS, str(count)), f"{name}/{number}of{count}": store}


def _noted(notes: Mapping[str, str], name: str) -> KeySpace | None:
    note = notes.get(KEYS + name)
    return None if note is None else KeySpace.from_note(note)


def _code(name: str, before: KeySpace, after: KeySpace) -> str:
    """Names one move, so that a flag left in place confirms no other."""
    return f"{name}:{sha256(f'{before} to {after}'.encode()).hexdigest()[:8]}"
