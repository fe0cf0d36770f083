"""The decorator in a whole Django project, in a process of its own."""

import os
import subprocess
import sys

import pytest

from tests.support.programs import ROOT


@pytest.mark.parametrize("backend_name", ["postgresql", "sqlite"])
def test_a_view_that_rolls_back_records_no_success(service, database, tmp_path, backend_name):
    url = database if backend_name == "postgresql" else f"sqlite:///{tmp_path}/shop.db"
    done = subprocess.run(
        [sys.executable, "-m", "tests.client.django_shop", url],
        cwd=ROOT,
        env=os.environ | {"SEMEL_ADDRESS": service.address},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Ran 3 tests" in done.stderr
