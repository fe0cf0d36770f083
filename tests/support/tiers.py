"""The three tiers of tests, and the check that keeps each test to its tier's programs."""

import pytest

from tests.support import programs

_UNIT = programs.ROOT / "tests" / "unit"
_SERVERS = {"postgres", "redis", "make_postgres", "make_redis", "new_redis"}
# These download and compile, which takes minutes where no cache is warm.
_BUILDING = {"clone", "image", "wheel"}
# These start and restart many servers, so they would take much of `make test`'s time.
_SLOW_FILES = {
    programs.ROOT / "tests" / name
    for name in (
        "benchmarks/test_command.py",
        "client/test_connections.py",
        "console/test_running.py",
        "deploy/test_rolling_restart.py",
        "faults/test_memory.py",
        "faults/test_soak.py",
        "ops/test_doctor.py",
        "ops/test_leaks.py",
        "ops/test_runbook.py",
        "regions/test_copies.py",
        "regions/test_forwarding.py",
        "regions/test_placement.py",
        "regions/test_race.py",
        "service/core/test_process.py",
        "stores/test_redis_store.py",
        "stores/losses/test_clones.py",
        "stores/losses/test_going_back.py",
        "stores/losses/test_no_false_alarm.py",
        "stores/losses/test_write_back.py",
    )
}
# What `make test` may run. The last comes with every Linux, and only root needs it.
_STANDARD_PROGRAMS = frozenset({"postgres", "redis-server", "setpriv"})


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    # Citus has no package, so its tests run only when they are asked for by name.
    if "citus" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if _needs_citus(item)])
        items[:] = [item for item in items if not _needs_citus(item)]
    for item in items:
        fixtures = set(item.fixturenames)
        if fixtures & _BUILDING:
            item.add_marker(pytest.mark.timeout(1200))
        if fixtures & {*_BUILDING, "pgbouncer"} or item.path in _SLOW_FILES or _needs_citus(item):
            item.add_marker(pytest.mark.extended)
        elif not fixtures & _SERVERS and (item.path.is_relative_to(_UNIT) or _on_sqlite(item)):
            item.add_marker(pytest.mark.fast)
        # Some take minutes beside other tests, and a slow machine must not pass for a hang.
        if item.get_closest_marker("extended") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(900))


def _needs_citus(item):
    return item.get_closest_marker("citus") is not None


def _on_sqlite(item):
    return hasattr(item, "callspec") and item.callspec.params.get("backend") == "sqlite"


@pytest.hookimpl(tryfirst=True)  # before fixtures start anything
def pytest_runtest_setup(item):
    if item.get_closest_marker("extended"):
        programs.allowed = None
    else:
        programs.allowed = frozenset() if item.get_closest_marker("fast") else _STANDARD_PROGRAMS
