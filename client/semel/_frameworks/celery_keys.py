"""Gives each Celery task a default key that stays the same when its sender runs again.

A task's id would not do: Celery makes a new one each time that work sends a task, and each time
that a callback fires. So the key travels in a header. Importing this module connects the signals.
"""

import uuid
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

import celery
from celery import signals

from semel._attempt.current import Activity
from semel._outbound import enclosing_work
from semel._supported import require
from semel._values.keys import downstream_key

require("celery")

_KEY = "semel_key"
_NESTING = "replaced_task_nesting"


def own_headers(request: Any) -> dict[str, Any]:
    """The headers of a task's message that are not Celery's."""
    return dict(request.headers or {})


def default_key(request: Any) -> str:
    return str(own_headers(request).get(_KEY) or request.id)


class _TaskKeys:
    """Derives keys for the tasks that one attempt sends, by counting the sends of each name."""

    def __init__(self, sender: str) -> None:
        self._sender = sender
        self._sent: Counter[str] = Counter()
        self._by_id: dict[str, str] = {}

    def key_for(self, name: str, task_id: str | None) -> str:
        # Every task of a chord's header carries its body, which must get one key.
        if task_id in self._by_id:
            return self._by_id[task_id]
        self._sent[name] += 1
        key = downstream_key("celery", name, self._sender, str(self._sent[name]))
        if task_id is not None:
            self._by_id[task_id] = key
        return key

    def stamped(self, signature: Any, *, keep_ids: bool = False) -> dict[str, Any]:
        """A copy of a signature, with a key for each of its tasks that needs one."""
        copy, options = dict(signature), signature.get("options") or {}
        if signature.get("subtask_type") in ("chain", "group", "chord"):
            parts = copy["kwargs"] = dict(signature["kwargs"])
            for name in ("tasks", "header", "body"):
                if isinstance(part := parts.get(name), dict):
                    parts[name] = self.stamped(part, keep_ids=keep_ids)
                elif part:
                    parts[name] = [self.stamped(each, keep_ids=keep_ids) for each in part]
            return copy
        headers, task_id = options.get("headers") or {}, options.get("task_id")
        if _KEY not in headers and not (task_id and (keep_ids or _was_chosen(task_id))):
            key = self.key_for(signature["task"], task_id)
            copy["options"] = {**options, "headers": {**headers, _KEY: key}}
        return copy


_keys_of_work: WeakKeyDictionary[Activity, _TaskKeys] = WeakKeyDictionary()


def _was_chosen(task_id: str) -> bool:
    """Whether the sender chose this task id, which then stays the key.

    Celery's own ids are random UUIDs.
    """
    try:
        return uuid.UUID(task_id).version != 4
    except ValueError:
        return True


@signals.before_task_publish.connect
def _key_task_of_work(headers: dict[str, Any], body: Any, **_: object) -> None:
    """In the sender, gives keys to a task that protected work sends, and to its chord."""
    work = enclosing_work()
    # Version 1 of Celery's protocol has no id in its headers.
    if work is None or not work.protected or "id" not in headers:
        return
    running: Any = celery.current_task
    same_id = bool(running) and running.request.id == headers["id"]
    if same_id and (running.request.get(_NESTING) or 0) == (headers.get(_NESTING) or 0):
        return  # The task's own retry. A task that replaces it has its id, but is other work.
    if work not in _keys_of_work:
        _keys_of_work.setdefault(
            work, _TaskKeys(downstream_key(work.namespace, work.scope, work.key, work.phase))
        )
    keys = _keys_of_work[work]
    if same_id or not _was_chosen(headers["id"]):
        headers[_KEY] = keys.key_for(headers["task"], headers["id"])
    _arguments, _keywords, canvas = body
    if canvas.get("chord"):
        canvas["chord"] = keys.stamped(canvas["chord"])


@signals.task_prerun.connect
def _key_following_tasks(task: Any, **_: object) -> None:
    """In the worker, gives keys to the task's callbacks, and to the next task in its chain."""
    request = task.request
    if not (request.callbacks or request.errbacks or request.chain):
        return
    keys = _TaskKeys(default_key(request))
    # If this task's id is its key, the ids that came in its message are as steady as that.
    keep_ids = _KEY not in own_headers(request)
    for name in ("callbacks", "errbacks"):
        if following := getattr(request, name):
            setattr(request, name, [keys.stamped(each, keep_ids=keep_ids) for each in following])
    if request.chain:  # It is in reverse order.
        request.chain = [*request.chain[:-1], keys.stamped(request.chain[-1], keep_ids=keep_ids)]
