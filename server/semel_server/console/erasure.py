"""Runs an account's erasure, or its dry run, in the background."""

import asyncio
import logging
import secrets
from copy import copy

from semel.errors import SemelError
from semel.v1 import admin_pb2 as pb
from semel_server.console.admin import AdminClient

log = logging.getLogger(__name__)


class Erasure:
    """Sends Erase page by page, in a task that outlives the browser's tab.

    The erase page starts one, and reads its progress.
    """

    def __init__(self, admin: AdminClient, request: pb.EraseRequest) -> None:
        self.id = secrets.token_urlsafe(12)
        self.request = request
        self.totals = pb.EraseResponse()
        self.finished = False
        self.error: SemelError | None = None
        # What its button started. A second press leads there, and starts nothing.
        self.next: Erasure | None = None
        self.task = asyncio.create_task(self._walk(admin))

    async def _walk(self, admin: AdminClient) -> None:
        request, totals = copy(self.request), self.totals
        try:
            while not self.finished:
                page: pb.EraseResponse = await admin.call("Erase", request)
                totals.matched += page.matched
                totals.erased += page.erased
                totals.held += page.held
                totals.in_progress += page.in_progress
                totals.with_receipt += page.with_receipt
                totals.corrupt_ids.extend(page.corrupt_ids)
                new = [it for it in page.missing_shards if it not in totals.missing_shards]
                totals.missing_shards.extend(new)
                totals.progress = page.progress
                request.page_token = page.next_page_token
                self.finished = not page.next_page_token
        except SemelError as error:
            self.error = error
        finally:
            if not (self.finished or request.dry_run):
                log.warning("erasure_interrupted", extra={"namespace": request.namespace})
