"""`python -m benchmarks.features`, at its smallest."""

import sys

import pytest

from tests.support.daemon import run
from tests.support.programs import ROOT

pytestmark = pytest.mark.extended


def test_every_feature_has_a_row_of_figures():
    table = run(sys.executable, "-m", "benchmarks.features", "--seconds=0", "--turns=1", cwd=ROOT)
    rows = [line.split(" | ") for line in table.splitlines()[2:]]
    for feature in ("sealed", "ASGI", "DRF", "gRPC", "Receipt", "watch", "hold", "Waiters", "new"):
        assert any(feature in row[0] for row in rows), feature
    assert all(len(row) == 6 and float(row[3].replace(",", "")) > 0 for row in rows)
