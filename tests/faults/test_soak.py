"""What the soak counts as growth."""

from tests.faults.soak import Sample, problems


def run(memory=lambda t: 90e6, rows=lambda t: 30_000, table=lambda t: 40e6):
    return problems([Sample(memory(t), rows(t), table(t)) for t in range(90)])


def test_filling_up_and_a_saw_tooth_pass():
    assert run(memory=lambda t: 70e6 + min(t, 20) * 1e6, table=lambda t: 40e6 + t % 6 * 5e6) == []


def test_a_leak_fails():
    (problem,) = run(memory=lambda t: 70e6 + t * 0.5e6)
    assert problem.startswith("memory kept growing")


def test_a_reaper_that_falls_behind_fails():
    (problem,) = run(rows=lambda t: 30_000 + t * 500)
    assert problem.startswith("rows kept growing")


def test_level_memory_over_the_limit_fails():
    assert run(memory=lambda t: 260e6) == ["memory reached 260 MB"]
