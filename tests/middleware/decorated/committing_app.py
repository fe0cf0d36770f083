"""For each kind of handle, a route that a test can kill between its commit and its response."""

import os
from typing import Annotated

from fastapi import Depends, FastAPI

import semel
from semel.fastapi import idempotent
from tests.middleware.decorated.handles import ALCHEMY, PSYCOPG, Db, dependency
from tests.middleware.decorated.routes import current_user
from tests.middleware.workers import reach

app, client = FastAPI(), semel.AsyncClient()


def add_route(kind):
    @app.post("/" + kind.replace(" ", "-"))
    @idempotent(client, "pay", caller=current_user, receipt="db")
    async def pay(db: Annotated[object, Depends(dependency(kind, os.environ["DATABASE_URL"]))]):
        await Db(db).write(kind)
        await Db(db).commit()
        reach("after the commit")


for kind in ALCHEMY + PSYCOPG:
    add_route(kind)
