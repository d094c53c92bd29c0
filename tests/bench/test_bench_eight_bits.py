"""Workloads that allow 8 bits: who is held to which error, and what is recorded."""

import dataclasses
import importlib.util
import runpy
from pathlib import Path

import pytest
import torch
from eight_bits import Emulation
from helpers import backend

from attn_dispatch.bench import results, tables
from attn_dispatch.bench.measure import measure
from attn_dispatch.bench.plan import make_jobs
from attn_dispatch.bench.results import Results, Row, Run
from attn_dispatch.bench.shapes import BlockSparse, SlidingTile
from attn_dispatch.bench.workloads import FORWARD, SIXTEEN_BITS, Workload

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
BLOCKS = BlockSparse(heads=2, blocks=4, top_k=2, min_keys=9, allow_8bit=True)
TILES = SlidingTile(canvas=(3, 5, 19), tile=(2, 4, 8), order="raster", text=5, allow_8bit=True)


def rows_of(shape, *kernels):
    workload = Workload("small", shape, (SIXTEEN_BITS,), (FORWARD,), turns=True)
    with backend("narrow", *kernels):
        (job,) = make_jobs([workload], "cpu", ["narrow", "reference", SIXTEEN_BITS])
        return {row.contender: row for row in measure(job, FORWARD, 0.001)}


@pytest.mark.parametrize("shape", [BLOCKS, TILES], ids=["blocks", "tiles"])
def test_each_row_has_its_error_and_says_whether_it_used_8_bits(shape, tmp_path):
    rows = rows_of(shape, Emulation().kernel(shape.spec.name))
    assert rows["narrow"].approximate and 0.03 < rows["narrow"].error < 0.045
    for name in ("reference", SIXTEEN_BITS):
        assert rows[name].approximate is False and rows[name].error < 0.01
    saved = Results("cpu", "CPU", [Run("", "", {}, ["narrow"])], list(rows.values()))
    saved.save(tmp_path / "results.json")
    table = tables.errors_beside_speed(results.load(tmp_path / "results.json"))
    assert [cells[2:4] for cells in table.rows] == [
        (n, "8" if n == "narrow" else "16") for n in rows
    ]


@pytest.mark.parametrize("falls_back", [False, True])
def test_a_kernel_that_falls_back_on_the_device_counts_as_16_bits(falls_back):
    def exactly(problem, args, result):
        result.out[...], result.lse[...] = BLOCKS.spec.dense(args)[:2]

    exact = Emulation().kernel("block_sparse", run=exactly, permission=None, error_rule=None)
    narrow = Emulation().kernel("block_sparse", name="8-bit", rank=20)
    narrow = dataclasses.replace(narrow, run=exactly) if falls_back else narrow
    assert rows_of(BLOCKS, exact, narrow)["narrow"].approximate is not falls_back


@pytest.mark.parametrize(
    ("levels", "stated", "reason"), [(7, True, "its rule makes"), (7, False, "outside 0 to 0.1")]
)
def test_a_kernel_that_errs_too_much_gets_no_time(levels, stated, reason):
    narrow = Emulation(levels=levels).kernel("block_sparse")
    row = rows_of(BLOCKS, narrow if stated else dataclasses.replace(narrow, error_rule=None))
    assert row["narrow"].ms is None and reason in row["narrow"].reason


def test_the_page_gives_errors_beside_speed(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    place = "sliding_tile", "wan-720p-8bit", FORWARD
    rows = [
        Row(*place, "sm90", ms=2.0, flops=16 * 10**11, error=0.0391, approximate=True),
        Row(*place, "auto", chose="sm90"),
        Row(*place, SIXTEEN_BITS, ms=2.5, error=0.002, approximate=False),
    ]
    pages = runpy.run_path(str(BENCHMARKS / "report.py"))["pages"]
    page, summary = pages([Results("cuda", "Card", [Run("", "", {}, ["sm90"])], rows)]).values()
    assert "| wan-720p | 2.00 | 800 | 1.25x |  | 0.039 |" in summary
    assert "| sm90 | 8 | 2.00 ms | 800 TFLOP/s | 1.25x | 0.0391 |" in page
    assert "| sm90 | speed over 16-bit | ≥ 1.2x | 1.25x | holds |" in page


@pytest.mark.parametrize(("levels", "missed"), [(127, "DINOv2"), (15, "randn")])
def test_the_error_script_holds_a_kernel_to_its_bars(levels, missed, tmp_path, capsys):
    spec = importlib.util.spec_from_file_location("script", BENCHMARKS / "eight_bit_error.py")
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    script.KEYS = script.MANY_KEYS = 128
    # Normal numbers meet the bar for synthetic inputs, but not that for real ones.
    torch.save({"version": 1, "layers": {1: torch.randn(3, 1, 1, 99, 32)}}, tmp_path / "a.pt")
    options = f"--backend narrow --device cpu --head-size 64 --load {tmp_path}/a.pt"
    narrow = Emulation(levels=levels).kernel("block_sparse", name="8-bit")
    with backend("narrow", narrow), pytest.raises(SystemExit, match=f"over the bar: {missed}"):
        script.main(options.split())
    assert ("| randn | 0.03" in capsys.readouterr().out) == (levels == 127)
