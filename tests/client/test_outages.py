"""Postgres or its standby is away for longer than any timeout or lease."""

import pytest

from tests.client.outages import postgres_away, standby_away

pytestmark = pytest.mark.extended


@pytest.mark.parametrize("client_exits", [False, True], ids=["server dies", "client exits"])
def test_results_survive_while_either_process_does(client_exits):
    runs = postgres_away(6, client_exits=client_exits, lease=5, record_timeout=1)
    assert runs == {"one run": 54}


def test_no_key_is_in_doubt_whose_work_never_began():
    fates = standby_away(4, timeout=1)
    assert fates["grant withdrawn"]
    assert set(fates) <= {"grant withdrawn", "never granted", "completed"}
