"""Where `benchmarks/models.py` saves its rows."""

import importlib
from pathlib import Path

import pytest

from attn_dispatch.bench.results import Results, Row, Run, load


@pytest.fixture
def models(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = importlib.import_module("models")
    monkeypatch.setattr(module, "PUBLISHED", tmp_path / "models.json")
    module.save(run("first", a=1.0, b=2.0), None)
    return module


def run(command, device="Card", **times):
    rows = [Row("floydnet_block", name, "train", "auto", ms=ms) for name, ms in times.items()]
    return Results("cuda", device, [Run(command, "2030-01-01", {}, [])], rows)


def stored(path):
    results = load(path)
    assert {row.run for row in results.rows} == set(range(len(results.runs)))
    return [(row.workload, row.ms, results.runs[row.run].command) for row in results.rows]


def test_a_partial_run_keeps_the_other_rows(models):
    for _ in range(2):  # It saves after every workload.
        models.save(run("second", b=3.0), None)
    assert stored(models.PUBLISHED) == [("a", 1.0, "first"), ("b", 3.0, "second")]


def test_a_named_output_gets_only_its_own_rows(models, tmp_path):
    models.save(run("second", b=3.0), tmp_path / "mine.json")
    assert stored(tmp_path / "mine.json") == [("b", 3.0, "second")]
    assert stored(models.PUBLISHED) == [("a", 1.0, "first"), ("b", 2.0, "first")]


def test_two_cards_are_not_mixed(models):
    models.save(run("second", "Other", b=3.0), None)
    assert stored(models.PUBLISHED) == [("b", 3.0, "second")]
