"""Knows what really happened to production's store, and holds its servers to that.

The fault run's checker judges what callers saw of each key. These rules are about the whole store:
an alarm means that a record was lost, and after a loss nothing is granted.
"""

import math
from dataclasses import dataclass
from enum import StrEnum

from semel_server.core import codec
from semel_server.core.record import ID_BYTES, record_id
from semel_server.stores.base import IDENTITY
from semel_server.trust.notes import Standing
from tests.faults.checker import Circumstances
from tests.faults.history import Status
from tests.faults.later_rules import Loss, Period


class Excuse(StrEnum):
    """Each is how a row starts in the table "What can go unnoticed" of the lost-writes page.

    No fault edits rows, returns to a former store or moves a namespace, so three are never needed.
    """

    WITNESS_LAGGED = "Every server that knew has died, and Redis does not know"
    KNOWER_AWAY = "Redis cannot tell, and the only server that knows is frozen or cut off"
    KNOWER_NEW = "Redis cannot tell, and the only server that knows has just joined a lone one"
    SAME_INCARNATION = "Rows are put back without a change of incarnation"
    ROWS_EDITED = "Rows of `semel_records` alone are deleted or edited"
    TWO_STORES = "Servers move to a copy at another address, and back"
    STEP_UNSEEN = "A server starts after a step of the store's clock that no other has noted"
    MOVE_UNCONFIRMED = "A server starts while the main store is down"


@dataclass
class OpenLoss:
    """The store went back at `at`, and lacks `commits`."""

    at: float
    commits: list
    same_incarnation: bool
    # What Redis knew as the store went back.
    redis_knew_until: float
    # When a caller was first told something that the loss makes wrong, for an excusable reason.
    excused_at: float = math.inf


class Oracle:
    def __init__(self, world):
        self.known = Circumstances()
        self.production = None
        self.loss = None
        # Whether the store lacks a record, and no operator has accepted that.
        self.alarm_is_true = False
        # From when the servers' time may excusably be wrong.
        self.time_lost_at = math.inf
        # By record id: when an accepted loss had its copy, and until when the record is kept.
        self._copied = {}
        self._world = world
        # In seconds: how old an undisturbed server's knowledge of the others' commits can be.
        self._lag = 1.5 * world.timings.heartbeat + 20 * world.latency

    def take_stock(self):
        """Note what undisturbed servers, and Redis through them, must have learned by now."""
        now, production, redis = self._world.now, self.production, self._world.redis
        if production is None or not production.calm or self.loss:
            return
        for server in production.servers:
            since = max(server.calm_since, production.calm_since, server.started_at)
            if not (server.ready and server.calm) or now - since < self._lag:
                continue
            server.knows_until = now - self._lag
            if redis and redis.calm and now - max(since, redis.calm_since) > 2 * self._lag:
                told_by = now - self._world.timings.witness_interval - 6 * self._world.latency
                own = [
                    commit.at
                    for commit in production.database.commits[-8:]
                    if commit.server is server and commit.acknowledged_at < told_by
                ]
                redis.knows_until = max(redis.knows_until, now - self._lag - 0.2, *own)

    def store_goes_back(self, database):
        """Called just before `database` takes the place of production's."""
        self.take_stock()
        old, redis = self.production.database, self._world.redis
        commits = old.commits[len(database.commits) :]
        self._world.say(f"the store loses {len(commits)} commits")
        self.alarm_is_true |= bool(commits) or database.notes.get(IDENTITY) != old.notes[IDENTITY]
        if commits:
            same = database.incarnation == old.incarnation
            knew = redis.knows_until if redis else -math.inf
            self.loss = OpenLoss(self._world.now, commits, same, knew)

    def close_loss(self):
        """An operator is about to accept the loss, or has been shown none."""
        if loss := self.loss:
            # A server stops at once, though its note of the finding may take a while to land.
            stopped = any(it.ready and it.link.finding for it in self.production.servers)
            noticed = stopped or Standing.from_notes(self.production.database.notes).finding
            if not noticed and self._excuse(loss) is None:
                self._world.complain("a_loss_is_noticed", f"nobody noticed that of {loss.at:.3f}")
            period = Period(loss.commits[0].at - 1e-6, loss.at)
            self.known.losses.append(Loss(period, loss.at, min(loss.excused_at, self._world.now)))
            self.loss = None
            # What they knew was of the history that has now been given up.
            for knower in filter(None, [self._world.redis, *self.production.servers]):
                knower.knows_until, knower.calm_since = -math.inf, self._world.now

    def accepted(self, copies):
        """`copies` are what Redis held of production's records when the loss was accepted."""
        self.alarm_is_true = False
        for key, value in copies.items():
            if copy := codec.decode_copy(key, value):
                self._copied[key[-ID_BYTES:]] = self._world.now, copy.record.expires_at

    def forget_copies(self):
        self._copied.clear()

    def alarm(self, server):
        world = self._world
        if server.deployment is self.production and not self.alarm_is_true:
            world.complain("no_false_alarm", f"{server.name} stopped, though no record was lost")
        if server.deployment.name == "neighbour":
            world.complain("no_false_alarm", f"{server.name} stopped for another deployment")

    def first_reading(self, deployment):
        """A server that has not yet judged the store reads its clock."""
        if deployment is self.production and (error := deployment.clock_error * 1e6):
            noted = Standing.from_notes(deployment.database.notes).clock
            if abs(error + noted.skew - (noted.jump.lead if noted.jump else 0)) > 60e6:
                self._world.excuses[Excuse.STEP_UNSEEN] += 1
                self.time_lost_at = min(self.time_lost_at, self._world.now)

    def answered(self, server, operation):
        world, status, key = self._world, operation.answer.status, operation.request.key
        if server.deployment is not self.production or self.time_lost_at < math.inf:
            return
        if not self.production.holds(key):
            if any(link.finding for link in server.routing.links[:-1]):
                world.complain("a_loss_stops_one_shard", f"{server.name} stopped a sound store")
            return
        true_time = self.production.database.clock() - self.production.clock_error * 1e6
        if server.link.up and abs(error := (server.link.now() - true_time) / 1e6) > 60:
            world.complain("time_is_steady", f"{server.name} is {error:.0f} s ahead")
        if status is Status.ACQUIRED and self._copied:
            since, until = self._copied.get(record_id(key.namespace, key.scope, key.key), (0, 0))
            if since < operation.sent and true_time < until - 5e6:
                world.complain("no_copied_key_runs_again", f"{key} was granted")
        loss = self.loss
        if loss and status in (Status.ACQUIRED, Status.ABSENT):
            if excuse := self._excuse(loss, server, reads=status is Status.ABSENT):
                world.excuses[excuse] += loss.excused_at == math.inf
                loss.excused_at = min(loss.excused_at, operation.sent)
            elif operation.sent > loss.at:
                world.complain(
                    "no_grant_after_a_loss", f"{server.name} answered {status} for {key}"
                )

    def _excuse(self, loss, granter=None, *, reads=False):
        """Why the loss may still be unnoticed. None if it may not."""
        now, timings, redis = self._world.now, self._world.timings, self._world.redis
        servers = [server for server in self.production.servers if server.alive]
        own = {commit.server for commit in loss.commits if commit.acknowledged_at < loss.at}
        first = loss.commits[0].at
        knowers = [it for it in servers if it in own or it.knows_until > first]
        if granter in knowers and not (loss.same_incarnation and (reads or granter not in own)):
            return None
        back_at = max(loss.at, self.production.calm_since)
        calm = self.production.calm and all(server.calm for server in servers)
        if loss.same_incarnation:
            last = max([back_at, *[server.calm_since for server in servers]])
            if not calm or now - last < self._lag:
                return Excuse.SAME_INCARNATION
        if redis and min(loss.redis_knew_until, redis.knows_until) >= first:
            if redis.calm and redis.calm_since < loss.at:
                return None
            newcomers = all(server.started_at >= loss.at for server in servers)
            if newcomers and now - loss.at < timings.witness_wait and not loss.same_incarnation:
                return None
        if not knowers:
            return Excuse.WITNESS_LAGGED
        able = [it for it in knowers if it.calm and "lossy" not in self.production.troubles]
        able = [it for it in able if it.calm_since < max(loss.at, now - timings.settling + 0.5)]
        if not able or self.production.lossy_until > loss.at:
            return Excuse.KNOWER_AWAY
        joined = min([max(server.calm_since, server.started_at) for server in able])
        if (
            joined > loss.at - timings.settling - self._lag
            and now - back_at < timings.settling - 0.1
        ):
            return Excuse.KNOWER_NEW
        return None
