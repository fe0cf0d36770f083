"""`semel recover`: shows what a store has lost, and takes the operator's decision."""

import asyncio
import getpass
import logging
import socket
import textwrap
from typing import TYPE_CHECKING, Annotated

import typer

from semel_server.cli.output import CommandError, Json, option, print_json, say, switch
from semel_server.cli.serve import (
    ConfigOption,
    RedisOption,
    RegionOption,
    StoreOption,
    read_settings,
)
from semel_server.core.errors import ConfigError, StoreError
from semel_server.core.limits import MESSAGE_CHARACTERS
from semel_server.core.timings import Timings

if TYPE_CHECKING:
    from semel_server.app.recovery import OperatorDecision
    from semel_server.config import Config
    from semel_server.trust.recovery import StoreReport

_OWN_OPTIONS = (
    *("accept_loss", "as_new_store", "accept_clock", "without_redis"),
    *("reason", "operator", "only", "json"),
)
_AFTER_A_LOSS = (
    "If another database has those writes, point the servers at it instead.",
    "Keys used in that span may look new. Find them in your own systems, and stop their retries"
    " or settle them there. Results that Redis still holds need nothing: accepting the loss writes"
    " them back.",
    "Repeat each resolve, redact, correct and erase that was made in that span.",
    "Then resume with: semel recover --accept-loss --reason TEXT",
)
_IF_A_CLONE = "If this is a clone, run instead: semel recover --as-new-store --reason TEXT"
_ABOUT_THE_CLOCK = "Set the clock right. If it is right: semel recover --accept-clock --reason TEXT"


def recover(
    context: typer.Context,
    store: StoreOption = None,
    redis: RedisOption = None,
    config: ConfigOption = None,
    region: RegionOption = None,
    accept_loss: Annotated[
        bool, switch("--accept-loss", "Write back what Redis holds, and grant keys again.")
    ] = False,
    without_redis: Annotated[
        bool, switch("--without-redis", "Accept a loss although Redis is gone.")
    ] = False,
    as_new_store: Annotated[
        bool, switch("--as-new-store", "Give a clone an identity of its own.")
    ] = False,
    accept_clock: Annotated[
        bool, switch("--accept-clock", "Take the store's clock as it is now.")
    ] = False,
    reason: Annotated[str, option("TEXT", "Why. The store keeps it.")] = "",
    operator: Annotated[str, option("NAME", "Who decides. [default: user@host]")] = "",
    only: Annotated[
        str, option("NAME", "Which store: main, a namespace, or a shard such as events/3.")
    ] = "",
    json: Json = False,
) -> None:
    """Show what a store has lost, or resume after it. Give it the settings of `serve`."""
    from semel_server.app.recovery import OperatorDecision
    from semel_server.app.stores import store_urls
    from semel_server.trust.recovery import Choice

    choices = {
        "accept-loss": accept_loss,
        "as-new-store": as_new_store,
        "accept-clock": accept_clock,
    }
    chosen = [choice for choice, given in choices.items() if given]
    reason, operator = reason.strip(), operator.strip()
    if len(chosen) > 1:
        raise ConfigError(f"--{chosen[0]} and --{chosen[1]} exclude each other")
    if chosen and not reason:
        raise ConfigError(f"--{chosen[0]} needs --reason")
    if max(len(reason), len(operator)) > MESSAGE_CHARACTERS:
        raise ConfigError(f"--reason and --operator take {MESSAGE_CHARACTERS} characters at most")
    settings = read_settings(context, insecure=True, **dict.fromkeys(_OWN_OPTIONS))
    if without_redis:
        settings = settings.model_copy(update={"redis": None})
    urls = {name: url for url, name in store_urls(settings).items()}
    # A namespace's name stands for all of its shards.
    groups = list(dict.fromkeys(name.partition("/")[0] for name in urls))
    if chosen and not only and len(groups) > 1:
        raise ConfigError(f"--{chosen[0]} needs --only and one of {', '.join(groups)}")
    urls = {name: url for name, url in urls.items() if only in ("", name, name.partition("/")[0])}
    if not urls:
        raise ConfigError(f"--only: the stores are {', '.join(groups)}")

    logging.disable()
    if chosen:
        who = operator or _this_user()
        decision = OperatorDecision(Choice(chosen[0]), who, reason, without_redis)
        asyncio.run(_decide(settings, urls, context.obj, decision))
        return
    reports = {
        name: asyncio.run(_inspect(settings, url, context.obj)) for name, url in urls.items()
    }
    if json:
        print_json({name: _as_json(report) for name, report in reports.items()})
    else:
        for name, report in reports.items():
            _show(name, report)
    sound = (not (isinstance(it, str) or it.finding or it.clock.jump) for it in reports.values())
    raise typer.Exit(0 if all(sound) else 1)


async def _inspect(config: "Config", url: str, timings: Timings) -> "StoreReport | str":
    """The store's report, or why there is none."""
    from semel_server.app.recovery import reach
    from semel_server.trust.recovery import inspect

    async with reach(config, url, timings) as lookout:
        try:
            return await inspect(lookout)
        except StoreError as error:
            return str(error)


async def _decide(
    config: "Config", urls: dict[str, str], timings: Timings, decision: "OperatorDecision"
) -> None:
    """Carry the decision out on one store, or on those of several shards that need it."""
    from semel_server.app.recovery import NothingToAcceptError, RecoveryError, decide, reach

    unsealing = decision.choice == "accept-loss"
    failures, needless = [], 0
    for name, url in urls.items():
        async with reach(config, url, timings, unsealing=unsealing) as lookout:
            try:
                written = await decide(lookout, decision)
            except NothingToAcceptError as error:
                needless += 1
                if needless == len(urls):
                    subject = name if len(urls) == 1 else name.partition("/")[0]
                    failures.append(f"store {subject} {error}")
                continue
            except RecoveryError as error:
                failures.append(f"store {name} {error}")
                continue
            except StoreError as error:
                failures.append(f"store {name}: {error}")
                continue
        if written is not None:
            say(f"Wrote {written.records:,} finished records back from Redis.")
            if count := written.without_results:
                say(f"  {count:,} replay without a result: their copies were void.")
        say(f"Done. The servers of store {name} grant keys again within a few seconds.")
    if failures:
        raise CommandError("; ".join(failures))


def _show(name: str, report: "StoreReport | str") -> None:
    from semel_server.trust.notes import LossKind, utc

    if isinstance(report, str):
        say(f"Store {name} cannot be read: {report}")
        _advise("If it has been emptied, restore it. If you cannot, run `semel migrate` first.")
        return
    finding, clock, recoveries = report
    if finding is None:
        say(f"Store {name} has no loss to recover from.")
    else:
        say(f"Store {name}: {finding.summary}.")
        start = utc(finding.lost_from) if finding.lost_from else "the beginning"
        say(f"  Writes from {start} to {utc(finding.lost_until)} may be missing.")
        _advise(*_AFTER_A_LOSS, *[_IF_A_CLONE] * (finding.kind is not LossKind.LOST_WRITES))
    if clock.summary:
        say(f"Store {name}: {clock.summary}.")
        _advise(_ABOUT_THE_CLOCK)
    for it in recoveries:
        say(f"  {utc(it.at)}  --{it.choice} by {it.who}: {it.reason} ({it.summary})")


def _advise(*steps: str) -> None:
    for step in steps:
        for line in textwrap.wrap(
            step, 100, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False
        ):
            say(line)


def _as_json(report: "StoreReport | str") -> object:
    from msgspec import to_builtins

    return {"error": report} if isinstance(report, str) else to_builtins(report._asdict())


def _this_user() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = "unknown"
    return f"{user}@{socket.gethostname()}"
