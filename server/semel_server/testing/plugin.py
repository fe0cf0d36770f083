"""The pytest plugin. It loads on a base install too, so it imports nothing until it is used."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from semel_server.testing.sandbox import Sandbox


@pytest.fixture
def semel_sandbox() -> Iterator["Sandbox"]:
    """An empty Semel server that every client in this process uses until the test ends."""
    try:
        from semel_server.testing.sandbox import Sandbox
    except ModuleNotFoundError as error:
        pytest.fail(f"semel_sandbox needs Semel's `testing` extra: {error}", pytrace=False)
    with Sandbox() as sandbox:
        yield sandbox
