"""`attn-dispatch bench`, and the worker processes behind it."""

import json
import math
import os
import time
from dataclasses import dataclass

import pytest

from attn_dispatch.bench import plan, pool, results, shapes
from attn_dispatch.bench.workloads import Workload
from attn_dispatch.cli import main

TINY = "block_sparse --device cpu --shape blocks=4,top_k=2,head_size=8 --seconds 0.001"


def bench(words, capsys):
    with pytest.raises(SystemExit) as exit:
        main(["bench", *words.split()])
    return (exit.value.code or 0, *capsys.readouterr())


def test_json_file_and_plot(tmp_path, capsys):
    saved, picture = tmp_path / "results.json", tmp_path / "chart.png"
    code, out, _ = bench(f"{TINY} --json -o {saved} --plot {picture}", capsys)
    assert code == 0 and json.loads(out) == json.loads(saved.read_text())
    assert picture.read_bytes().startswith(b"\x89PNG")
    loaded = results.load(saved)
    assert loaded.runs[0].command == (
        "attn-dispatch bench block_sparse --shape blocks=4,top_k=2,head_size=8 --device cpu"
        " --seconds 0.001"
    )
    assert [row.key[2:] for row in loaded.rows if row.ms] == [
        (mode, name) for name in ("reference", "masked-sdpa") for mode in ("forward", "train")
    ]


def test_tables(capsys):
    code, out, _ = bench(f"{TINY} --mode forward", capsys)
    [ours] = [line for line in out.splitlines() if "reference *" in line]
    assert code == 0 and "train" not in out and "masked-sdpa" in out
    assert "TFLOP/s" in ours and "MiB" in ours and ours.rstrip().endswith("x")


def test_a_time_limit_is_not_passed_off_as_success(capsys):
    code, _, err = bench(f"{TINY} --time-limit 0.001", capsys)
    assert code == 1 and "the time limit left" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("floid", "Did you mean 'floyd'?"),
        ("floyd --workload n5", "unknown cpu workload 'n5'"),
        ("floyd --backend flex", "none of flex runs"),
        ("floyd --backend tritton", "unknown backend 'tritton'"),
        ("floyd --mode replay", "unknown mode 'replay'"),
        ("--shape n=4", "needs exactly one op"),
        ("floyd --shape grid=4x4", "unknown floyd setting 'grid'"),
        ("floyd --shape n=many", "n has 'many'"),
        ("floyd --shape n=0", "expected at least 1"),
        ("floyd --shape rows=200,padded=true", "at most n = 100"),
        ("floyd --shape dtype=int8", "unknown dtype"),
        ("floyd --shape dropout=2", "`dropout_p` is 2.0"),
        ("block_sparse --shape blocks=4", "no inputs fit"),
        ("sliding_tile --shape canvas=4x4", "expected sizes such as"),
        ("sliding_tile --shape windows=2x2x2", "has no centre"),
        ("split_k --shape heads=5", "heads"),
        (f"floyd --shape n={10**30}", "impossible size"),
        ("floyd --shape batch=1000000000", "no device has that"),
        ("sliding_tile --shape heads=1000000000", "expected at most"),
        ("block_sparse --shape min_keys=65", "a block has 64"),
        ("floyd --seconds 0", "expected a positive number"),
        ("floyd --plot chart.txt", "expected a name ending in"),
        ("floyd -o no/such/folder.json", "folder that can be written"),
    ],
)
def test_a_mistake_gets_one_line(words, message, capsys):
    code, out, err = bench(f"{words} --device cpu", capsys)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


@dataclass(frozen=True)
class Crashing(shapes.Floyd):
    def inputs(self, device):
        os._exit(1)


@dataclass(frozen=True)
class Hanging(shapes.Floyd):
    def inputs(self, device):
        time.sleep(3600)


def run(*kinds, workers):
    pool.start_server("cpu")
    workloads = [Workload(k.__name__, k(n=4, dtype="fp32"), modes=("forward",)) for k in kinds]
    jobs = [plan.Job(workload, "reference", "cpu") for workload in workloads]
    rows = pool.run(jobs, workers, 0.001, math.inf, lambda phase, job: None)
    return [(row.status, row.reason) for row in rows]


@pytest.mark.parametrize(("asked", "expected"), [(None, [0.1, 0.4, 1, 1]), (0.1, [0.1] * 4)])
def test_each_workload_has_its_own_seconds_unless_some_are_asked_for(asked, expected, monkeypatch):
    sent = []
    monkeypatch.setattr(pool._Worker, "send", lambda _, job, mode, seconds: sent.append(seconds))
    monkeypatch.setattr(pool._Worker, "receive", lambda _: [])
    names = ["small", "720p", "720p-8bit"]
    workloads = plan.choose_workloads("cuda", ["block_sparse"], names, ["forward"])
    workloads += plan.choose_workloads(
        "cuda", ["sliding_tile"], ["wan-480p"], ["forward"], ["heads=2"]
    )
    jobs = [plan.Job(workload, "auto", "cuda") for workload in workloads]
    list(pool.run(jobs, 1, asked, math.inf, lambda *_: None))
    assert sent == expected


def test_a_crash_in_turns_is_reported_for_all_who_shared_the_process():
    job = plan.Job(Workload("w", Crashing(n=4), modes=("forward",)), "auto", "cpu", (), ("peer",))
    rows = list(pool.run([job], 1, 0.001, math.inf, lambda *_: None))
    assert [row.contender for row in rows] == ["auto", "peer"]
    assert {row.reason for row in rows} == {"its process crashed, which auto, peer shared"}


@pytest.mark.parametrize("workers", [1, 2])
def test_a_crash_costs_one_row(workers):
    outcomes = run(shapes.Floyd, Crashing, shapes.Floyd, workers=workers)
    assert outcomes == [("ok", None), ("failed", "its process crashed"), ("ok", None)]


def test_a_hang_is_cut_short(monkeypatch):
    monkeypatch.setattr(pool, "ROW_SECONDS", (1, 1))
    assert run(Hanging, workers=2) == [("failed", "no answer in 1 s")]
