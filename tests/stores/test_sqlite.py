"""What is particular to the embedded store."""

import sqlite3
import stat
from contextlib import closing

import pytest

from semel_server.core.errors import ConfigError, StoreError
from tests.stores.rows import insert, read, write


async def test_its_files_are_private(tmp_path, open_store):
    await write(await open_store(f"sqlite:///{tmp_path}/semel.db"), insert(1))
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o600}


async def test_a_file_that_cannot_be_a_store_is_refused_and_left_alone(tmp_path, open_store):
    notes = tmp_path / "notes.txt"
    notes.write_text("not a database\n" * 100)
    for path in (notes, tmp_path, tmp_path / "missing" / "semel.db", "", ":memory:"):
        with pytest.raises(ConfigError, match=r"\Astore: .*\Z"):
            await open_store(f"sqlite:///{path}")
    assert notes.read_text() == "not a database\n" * 100


async def test_another_writer_makes_writes_fail_and_reads_go_on(tmp_path, open_store, timings):
    timings.store_call = 1
    store = await open_store(f"sqlite:///{tmp_path}/semel.db")
    await write(store, insert(1))
    with closing(sqlite3.connect(store.path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="locked"):
            await write(store, insert(2))
        assert list(await read(store, 1, 2)) == [1]
    assert await write(store, insert(2)) == set()
