"""The arithmetic of the bars, the results file, and the page that is generated from it."""

import importlib
import runpy
from pathlib import Path

import pytest

from attn_dispatch.bench import results, workloads
from attn_dispatch.bench.bars import BARS, Bar, judge
from attn_dispatch.bench.peers import PEERS
from attn_dispatch.bench.results import Results, Row, Run


@pytest.fixture(scope="module")
def report():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        return importlib.import_module("report")


def row(contender, ms=None, workload="n512", **fields):
    return Row("floyd", workload, "train", contender, ms=ms, **fields)


def made_up(*rows, device="Card"):
    run = Run("attn-dispatch bench", "2030-01-01", {"torch": "9"}, ["triton", "sm90"])
    return Results("cuda", device, [run], list(rows))


def bar(measure, limit, rivals=("a", "b"), subject="triton", **fields):
    return Bar("floyd", "n512", "train", subject, measure, limit, rivals, **fields)


MEASURED = made_up(
    row("triton", 2.0, peak_bytes=100, flops=8 * 10**11),
    row("triton", 1.6, workload="half"),
    row("auto", chose="triton"),
    row("a", 6.0, peak_bytes=800),
    row("b", 3.0, peak_bytes=400),
    row("dense", 8.0, flops=40 * 10**11),
    row("broken", status="failed", reason="it crashed"),
)


@pytest.mark.parametrize(
    ("given", "value", "holds"),
    [
        (bar("speed", 1.5), 1.5, True),
        (bar("speed", 1.501), 1.5, False),
        (bar("speed", 1.5, subject="auto"), 1.5, True),
        (bar("memory", 0.25), 0.25, True),
        (bar("memory", 0.1, ("a",)), 0.125, False),
        (bar("time", 1.15, (), baseline="half"), 1.25, False),
        (bar("added", 15, ("b",)), -1000, True),
        (bar("rate", 630, ()), 400, False),
        (bar("relative rate", 0.75, ("dense",), subject="auto"), 0.8, True),
        (bar("relative rate", 0.95, ("dense",)), 0.8, False),
        (bar("speed", 2, ("a", "broken")), 3, None),
        (bar("speed", 4, ("a", "broken")), 3, False),
        (bar("speed", 1, ("broken",)), None, None),
        (bar("speed", 1, subject="sm90"), None, None),
        (bar("speed", 1, subject="broken"), None, False),
    ],
)
def test_verdicts(given, value, holds):
    verdict = judge(given, MEASURED)
    assert (verdict.value, verdict.holds) == (pytest.approx(value), holds)


@pytest.mark.parametrize(("no_op_ms", "holds"), [(1.55, True), (1.53, False)])
def test_a_step_close_to_doing_nothing_holds(no_op_ms, holds):
    assert judge(bar("speed", 2), made_up(*MEASURED.rows, row("no-op", no_op_ms))).holds is holds


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_every_bar_names_rows_that_a_full_run_measures(device):
    known = {(w.op, w.name): w for w in workloads.WORKLOADS[device]}
    assert len(known) == len(workloads.WORKLOADS[device])
    for given in BARS[device]:
        if given.op == "floydnet_8_blocks":
            models = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "models.py"))
            assert models["WORKLOADS"][given.workload].keywords["blocks"] == 8
            continue
        if given.op == workloads.SWEEP:
            continue
        workload = known[given.op, given.workload]
        assert given.mode in workload.modes
        assert given.mode in known[given.op, given.baseline or given.workload].modes
        assert set(given.rivals) <= {*workload.peers, *workloads.YARDSTICKS, "triton", "sm90"}
    for workload in known.values():
        workload.shape.spec.normalize(**workload.shape.inputs("meta"))
        for name in set(workload.peers) - {workloads.NO_OP}:
            assert device in PEERS[workload.op, name].devices


def test_a_file_keeps_everything_and_another_version_is_refused(tmp_path):
    MEASURED.save(path := tmp_path / "results.json")
    assert results.load(path) == MEASURED
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="version 2; expected 1"):
        results.load(path)


def test_a_later_run_replaces_rows_and_is_marked():
    merged = results.merge([MEASURED, made_up(row("triton", 1.0))])
    verdict = judge(bar("speed", 2), merged)
    assert (len(merged.rows), verdict.value, verdict.note) == (7, 3.0, "from two runs")
    with pytest.raises(ValueError, match="from Card and from Other"):
        results.merge([MEASURED, made_up(device="Other")])


def test_the_page_shows_losses_misses_and_failures(report):
    failed = row("floydnet-compiled", status="failed", reason="no compiler")
    ours = row("triton", 4.0, peak_bytes=2**30), row("auto", chose="triton")
    card = made_up(*ours, row("floydnet", 3.0, peak_bytes=2**33), failed)
    other = made_up(row("auto", 1.0, peak_bytes=1), card.rows[2], device="NVIDIA Other 80GB")
    page, summary = report.pages([card, other]).values()
    figures = "4.00 (train) | floydnet | 0.75x | 1.00 GiB against 8.00 GiB | 3.00x"
    assert f"| n512 | B=1, H=6, D=64, n 512 | {figures} |" in summary
    losses = summary.partition("## Where we lose")[2]
    assert "| floyd | n512 | train | Card | floydnet | 0.750x |" in losses
    assert "Other" not in losses
    assert "| ≥ 1.4x | 0.750x | MISSED (floydnet-compiled failed) |" in page
    assert "| memory over floydnet | ≤ 0.25x | 0.125x | holds |" in page
    assert "| floydnet-compiled | failed: no compiler | n512 train |" in page


def test_the_page_says_when_another_card_ran_other_code_or_fewer_peers(report):
    names = "auto", "floydnet", "floydnet-compiled"
    card = made_up(*(row(name, 1.0, peak_bytes=1) for name in names))
    same = made_up(*card.rows, device="Other")
    older = made_up(*card.rows[:2], device="Other")
    older.runs[0].versions["attn-dispatch"] = "0.0.1"
    caveat = "Its figures are of version 0.0.1. They lack `floydnet-compiled`,"
    assert caveat in report.pages([card, older])[report.PAGE]
    assert "where that differs.\n" in report.pages([card, same])[report.PAGE]


@pytest.mark.parametrize(("ms", "said"), [(0.12, False), (0.3, True)])
def test_the_page_says_when_another_card_had_a_slow_host(ms, said, report):
    cards = made_up(row("no-op", 0.1)), made_up(row("no-op", ms), device="Other")
    assert (f"CPU takes {ms * 10:.1f} times as long" in report.pages(cards)[report.PAGE]) == said


def test_a_near_miss_is_not_rounded_to_its_bar(report):
    rows = row("auto", 1.0, peak_bytes=1), row("floydnet", 1.3992, peak_bytes=8)
    page = report.render([made_up(*rows)])
    assert "| ≥ 1.4x | 1.3992x | MISSED" in page


def test_the_page_compares_with_dense_attention_by_rate_and_never_by_time(report):
    place = "sliding_tile", "wan-480p", "forward"
    rows = (
        Row(*place, "sm90", ms=2.0, flops=10**12),
        Row(*place, "auto", chose="sm90"),
        Row(*place, "dense-cudnn", ms=10.0, flops=6 * 10**12),
    )
    page = report.render([made_up(*rows)])
    assert "| auto | rate over dense-cudnn | ≥ 0.95x | 0.833x | MISSED |" in page
    assert "| sm90 * | 2.00 ms | 500 TFLOP/s |  | 0.83x dense rate |" in page


def test_the_published_page_matches_the_published_results(report):
    pages = report.pages(report.load_devices(report.RESULTS))
    for path, expected in pages.items():
        assert path.read_text(encoding="utf-8") == expected, "run: python benchmarks/report.py"
    assert pages[report.PAGE].count("\n") <= 250
    assert report.CHART.is_file()
