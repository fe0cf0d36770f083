"""`semel export`, `import`, `retire` and `rekey`: the commands that work on a store directly.

Each imports the stores only when it runs, which keeps the other commands quick.
"""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from semel_server.cli.output import CommandError, note, option, progress, say
from semel_server.cli.serve import ConfigOption, RegionOption, StoreOption
from semel_server.core.errors import ConfigError, StoreError
from semel_server.core.timings import Timings

if TYPE_CHECKING:
    from semel_server.config import Config
    from semel_server.stores.base import Store

# In seconds. No caller waits on these calls, and each carries thousands of rows.
_STORE_CALL = 60.0


NamespaceOption = Annotated[
    str, option("NAME", "Work on this namespace, wherever --config keeps it. Needed for shards.")
]


def export(
    context: typer.Context,
    store: StoreOption = None,
    config: ConfigOption = None,
    region: RegionOption = None,
    namespace: NamespaceOption = "",
) -> None:
    """Write every record of a store, or of a namespace, to standard output as JSON Lines."""
    from semel_server.app.transfer.exporting import export_stores

    settings, namespace = _settings(context), namespace.strip()

    async def run() -> None:
        async with _using(_urls(settings, namespace), context.obj) as sources:
            with progress("Exporting") as advance:
                out = sys.stdout.buffer
                records, overtaken = await export_stores(sources, out, advance, namespace)
        note(f"Exported {records:,} records.")
        if overtaken:
            note("Servers are using the store, so this export may be behind it.")
            note("To move a deployment, run `semel retire` first.")

    asyncio.run(run())
    sharded = [
        name
        for name, it in settings.namespaces.items()
        if it.shards > 1 and it.home in (None, settings.region)
    ]
    if sharded and not namespace:
        note(f"Shards are left out. Export each with --namespace: {', '.join(sharded)}.")


def import_records(
    context: typer.Context,
    file: Annotated[
        typer.FileBinaryRead,
        typer.Argument(metavar="FILE", help="An export, or - for stdin.", show_default=False),
    ],
    store: StoreOption = None,
    config: ConfigOption = None,
    region: RegionOption = None,
    as_new_store: Annotated[
        bool,
        typer.Option("--as-new-store", help="For a clone: do not take the export's identity."),
    ] = False,
) -> None:
    """Add an export's records to a store, or to its namespace's shards.

    It overwrites none, and can be run again.
    """
    from semel_server.app.transfer.closing import why_closed
    from semel_server.app.transfer.importing import Export, Importer
    from semel_server.app.transfer.moving import move, require_movable
    from semel_server.app.transfer.rows import TransferError
    from semel_server.stores.sealed import Keyring, sealed

    settings = _settings(context)
    keyring = Keyring(settings.encryption_keys)

    def conflict(line: int, record_id: bytes) -> None:
        note(f"Line {line}: the store has another record for key_hash {record_id[4:12].hex()}.")

    async def run() -> bool:
        try:
            export = Export.of(file)
        except TransferError as error:
            raise CommandError(str(error)) from None
        name = export.first.namespace
        urls = _urls(settings, name)
        if not name:
            async with _using(urls, context.obj, create=True) as targets:
                return await add(export, targets)
        async with _using([settings.store_url], context.obj, create=True) as (main,):
            await require_movable(main, export.first, len(urls))
            async with _using(urls, context.obj, create=True) as targets:
                failed = await add(export, targets)
                if not failed and await move(main, export.first, targets):
                    say(f"Namespace {name} has moved. Restart its servers with these settings.")
                    if await why_closed(main):
                        say("The main store is still retired. Run `semel retire --undo` first.")
                return failed

    async def add(export: Export, targets: "list[Store]") -> bool:
        with progress("Importing") as advance:
            done = Importer([sealed(it, keyring) for it in targets], keyring, advance, conflict)
            try:
                await done.run(export, as_new_store=as_new_store)
            finally:
                say(
                    f"Added {done.added:,} records. Already there: {done.present:,}."
                    f" In conflict, and left as they were: {done.conflicts:,}."
                )
                if done.closed:
                    note("Servers refuse this store until a whole import ends with no conflict.")
        return bool(done.conflicts)

    raise typer.Exit(int(asyncio.run(run())))


def retire(
    context: typer.Context,
    store: StoreOption = None,
    config: ConfigOption = None,
    region: RegionOption = None,
    namespace: NamespaceOption = "",
    undo: Annotated[
        bool, typer.Option("--undo", help="Open it again, also after an unfinished import.")
    ] = False,
    new_store: Annotated[
        str, option("URL", "With --undo after an export: the store that imported it, or none.")
    ] = "",
) -> None:
    """Make every server refuse a store, before its records move to another."""
    from semel_server.app.transfer.closing import retire_stores
    from semel_server.app.transfer.reopening import abandon, reopen

    timings: Timings = context.obj

    settings, namespace, new_store = _settings(context), namespace.strip(), new_store.strip()
    urls = _urls(settings, namespace)
    if new_store and not undo:
        raise ConfigError("--new-store needs --undo")

    async def close() -> None:
        async with _using(urls, timings) as stores:
            await retire_stores(stores, timings)

    async def open_again() -> None:
        async with _using([settings.store_url, *urls], timings) as (main, *stores):
            if new_store.lower() not in ("", "none"):
                async with _using([new_store], timings) as (new,):
                    await abandon(new, stores[0], timings)
                say("The new store is closed for good. Delete it, since it holds results.")
            for opened in stores:
                await reopen(opened, main, export_is_unused=bool(new_store))

    asyncio.run(open_again() if undo else close())
    say("The store is open to servers." if undo else "Retired. Servers grant nothing from it.")
    if namespace and not undo and len(urls) == 1:
        note("That holds for every namespace in the same store, until `semel retire --undo`.")


def rekey(
    context: typer.Context,
    store: StoreOption = None,
    config: ConfigOption = None,
    region: RegionOption = None,
) -> None:
    """Seal every record with the first of encryption_keys. Servers may keep running."""
    from semel_server.app.stores import store_urls
    from semel_server.app.transfer.rekeying import rekey_store
    from semel_server.stores.sealed import Keyring
    from semel_server.stores.shards import shard_count

    settings = _settings(context)
    if not settings.encryption_keys:
        raise ConfigError("rekey needs encryption_keys, in --config or SEMEL_ENCRYPTION_KEYS")
    keyring = Keyring(settings.encryption_keys)

    async def run() -> None:
        for url, name in store_urls(settings).items():
            async with _using([url], context.obj) as (opened,):
                with progress(f"Rekeying the {name} store") as advance:
                    rewritten = await rekey_store(
                        opened, keyring, context.obj, advance, shard_count(url)
                    )
            say(f"Rewrote {rewritten:,} records in the {name} store. It needs only the first key.")

    asyncio.run(run())


def _settings(context: typer.Context) -> "Config":
    from semel_server.config import load

    if context.args:
        # Not quoted: it may be a URL with a password.
        raise ConfigError(f"{context.info_name} takes the store as --store URL")
    flags = {name: context.params.get(name) for name in ("store", "config", "region")}
    # These commands listen nowhere, so they need neither TLS nor callers.
    return load(flags | {"insecure": True}, os.environ)


def _urls(settings: "Config", namespace: str) -> list[str]:
    from semel_server.app.stores import local_urls_of

    return local_urls_of(settings, namespace) if namespace else [settings.store_url]


@asynccontextmanager
async def _using(
    urls: list[str], timings: Timings, *, create: bool = False
) -> AsyncIterator[list["Store"]]:
    from semel_server.app.transfer.rows import TransferError
    from semel_server.stores import SharedPools, store_for

    timings = replace(timings, store_call=max(timings.store_call, _STORE_CALL))
    pools: SharedPools = {}
    stores = [store_for(url, timings, pools) for url in urls]
    try:
        for store in stores:
            if not create:
                # Opening would make an empty store out of a mistyped name.
                await store.notes()
            await store.open()
        yield stores
    except (StoreError, TransferError) as error:
        raise CommandError(str(error)) from None
    finally:
        for store in stores:
            await store.close()
