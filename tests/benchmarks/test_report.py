"""From samples to verdicts, tables and the chart."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks import chart, report
from benchmarks.results import Results, summarise
from benchmarks.rounds import Measurements
from benchmarks.rows import Target, table
from benchmarks.turns import compare

pytestmark = pytest.mark.fast

ROWS = table(1000)


def record(found, load, *rates):
    found.samples[load] = [{"rate": rate} for rate in rates]
    found.trial[load] = rates[0]


def markdown(rows):
    text = report.markdown(Results("A machine", {}, 3, 1, rows, [], None))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]


@pytest.fixture
def first():
    semel, restate, dbos, _ = (entry.load for entry in ROWS["first"].entries)
    found = Measurements()
    record(found, semel, 9000, 100, 6000)
    record(found, replace(semel, processes=2, callers=256), 24000, 24000, 24000)
    record(found, restate, 2000, 2100, 1900)
    record(found, replace(restate, callers=256), 3000, 3000, 3000)
    record(found, dbos, 500, 500, 500)
    record(found, replace(dbos, driver="tasks"), 1200, 1200, 1200)
    return summarise({"first": ROWS["first"]}, found)


def test_targets_compare_medians_with_the_peers_faster_driver(first):
    found = [(v.against, v.ratio, v.ratio_at_best, v.met) for v in first[0].verdicts]
    assert found == [("Restate", 3, 8, True), ("DBOS", 5, 20, False)]


def test_the_table_shows_spread_best_concurrency_and_misses(first):
    lines, x = markdown(first), report.TIMES
    assert ["Semel", "64 tasks", "6,000", "100 to 9,000", ""] in lines
    assert ["Semel", f"2 {x} 256 tasks (best)", "24,000", "24,000 to 24,000", ""] in lines
    assert ["Restate", "256 tasks (best)", "3,000", "3,000 to 3,000", f"2.00{x}"] in lines
    assert [first[0].title, f"≥ 6{x} DBOS", f"5.00{x}", f"20.00{x}", "**missed**"] in lines


def test_batches_are_held_to_pgbench_at_its_best():
    semel, pgbench = (entry.load for entry in ROWS["batch"].entries)
    found = Measurements()
    record(found, semel, 3000)
    record(found, pgbench, 1000)
    record(found, replace(pgbench, callers=4), 2000)
    [verdict] = summarise({"batch": ROWS["batch"]}, found)[0].verdicts
    assert (verdict.ratio, verdict.ratio_at_best, verdict.met) == (3, 1.5, False)


def test_without_semel_there_are_figures_but_no_ratios():
    found = Measurements()
    for entry in ROWS["first"].entries[1:]:
        record(found, entry.load, 1000)
    [row] = summarise({"first": ROWS["first"], "unary": ROWS["unary"]}, found)
    assert (len(row.lines), row.verdicts) == (3, [])
    assert ["System", "Callers", "calls/s", "Spread"] in markdown([row])


@pytest.mark.parametrize(
    ("relation", "met"),
    [("≥", [False, True, True]), ("≤", [True, True, False]), ("<", [True, False, False])],
)
def test_bounds(relation, met):
    assert [Target(relation, 1).met(ratio) for ratio in (0.99, 1, 1.01)] == met


def test_bars_are_in_proportion(first):
    shapes = ElementTree.fromstring(chart.svg(first)).findall("{*}rect")[1:]
    widths = [float(shape.get("width")) for shape in shapes]
    assert [w / widths[0] for w in widths] == pytest.approx([1, 4, 1 / 3, 1 / 2, 1 / 5], abs=0.01)


@pytest.mark.parametrize(("rates", "more"), [((1, 2, 3, 4), True), ((1, 4, 3, 2), False)])
def test_the_trial_goes_past_64_callers_only_before_a_peak(rates, more):
    *tried, last, _ = ROWS["batch"].entries[-1].candidates()
    assert Measurements(trial=dict(zip(tried, rates, strict=True))).worth_trying(last) is more


def test_more_processes_are_tried_near_the_peak_of_one():
    loads = ROWS["first"].entries[0].candidates()
    found = Measurements(trial=dict(zip(loads, (1, 2, 3, 4, 9, 5), strict=False)))
    tried = [(it.processes, it.callers) for it in loads[6:] if found.worth_trying(it)]
    assert tried == [(2, 64), (2, 256), (4, 64), (4, 256)]


def test_turns_are_compared_in_pairs_so_that_shared_noise_cancels():
    blocks = [{"new": [110, 220], "old": [100, 200]}, {"new": [55], "old": [50]}]
    found = compare("", blocks, "new", "old")
    assert (found.ratio, found.error, found.rate) == pytest.approx((1.1, 0, 110))
