"""The sweep that holds the default and the tuned choice against the best backend."""

import importlib
import json
from pathlib import Path

import pytest

import attn_dispatch as ad
from attn_dispatch.bench.workloads import WORKLOADS

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("selection_sweep")


def test_the_shapes_are_distinct_and_cover_each_op_in_both_modes(sweep):
    cases = sweep.draw_cases(1, 30, list(sweep.DRAWS))
    assert len({case.shape for case in cases} - {w.shape for w in WORKLOADS["cuda"]}) == 30
    kinds = [(case.op, case.train) for case in cases]
    assert {kinds.count((op, train)) for op in sweep.DRAWS for train in (False, True)} == {5}


@pytest.mark.parametrize(
    ("default", "tuned", "passes"),
    [("near", "best", True), ("far", "best", False), ("best", "near", False)],
)
def test_each_choice_has_its_own_limit(sweep, default, tuned, passes):
    ms = {"far": 2.3, "best": 2.0, "near": 2.1}
    row = sweep.Row("floyd", "n=9", "train", ms, {"default": default, "tuned": tuned})
    assert sweep.report([row]) == passes


@pytest.mark.parametrize("seed", [0, 1])
def test_todays_ranks_choose_well_by_the_stored_times(sweep, seed):
    stored = BENCHMARKS / "results" / "selection" / f"h200_seed{seed}.json"
    rows = json.loads(stored.read_text())["rows"]
    for case, row in zip(sweep.draw_cases(seed, 30, list(sweep.DRAWS)), rows, strict=True):
        assert row["shape"] == str(case)
        choice = ad.explain(case.op, **case.inputs("meta"), device="h100")
        ratio = row["ms"][sweep.label_of(choice)] / min(row["ms"].values())
        assert ratio <= sweep.LIMITS["default"], choice
