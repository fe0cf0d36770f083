import logging
import os
import sys
from types import SimpleNamespace

import pytest

from semel._transport.endpoint import Endpoint
from semel_server import cli
from tests.ops.helpers import Api


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SEMEL_", "OTEL_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def connect(closing):
    return lambda server, *args, **options: Api(
        closing(Endpoint(server.address).open()), *args, **options
    )


@pytest.fixture
def semel(monkeypatch, capsys, timings):
    """Runs the command line in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["semel", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.run(timings)
        logging.disable(logging.NOTSET)  # some commands turn logging off for their process
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code, out=out, err=err)

    return run
