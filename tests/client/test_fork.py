import subprocess
import sys
from pathlib import Path

import pytest

import semel


@pytest.mark.parametrize("state", ["unused", "used", "busy"])
def test_both_clients_work_in_parent_and_child(service, key, state):
    script = Path(__file__).with_name("forking.py")
    subprocess.run([sys.executable, script, service.address, key, state], check=True, timeout=200)


def test_an_ending_still_goes_out_when_the_process_exits(service, key):
    code = f"""if True:
        import asyncio, semel
        @semel.AsyncClient({service.address!r}).idempotent("exit", key=str, on_unknown="hold")
        async def charge(key):
            asyncio.current_task().cancel()
        asyncio.run(charge({key!r}))
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
    assert "CancelledError" in done.stderr
    with semel.Client(service.address) as client:
        assert client.lookup(key, operation="exit").state is semel.State.COMPLETED
