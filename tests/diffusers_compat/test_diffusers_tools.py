"""`attn-dispatch show` on a schedule, the example and the benchmark."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

from attn_dispatch import cli
from attn_dispatch._runtime import planning
from attn_dispatch.cli._schedule_picture import draw
from attn_dispatch.compat.diffusers import Schedule

ROOT = Path(__file__).parents[2]
SMALL, FULL = (1, 1, 1), (1, 1, 4)
SCHEDULE = Schedule(
    tile=(1, 1, 2),
    canvas=(1, 1, 8),
    windows=(((FULL, FULL), (FULL, SMALL)), *[((SMALL, SMALL), (SMALL, FULL))] * 2),
    recalls=(((1.0, 1.0), (1.0, 0.9)), *[((0.8, 0.9), (0.9, 1.0))] * 2),
)


def test_the_picture_has_a_row_for_each_layer_and_a_column_for_each_step():
    def shown(head):
        images = [panel.images[0] for panel in draw(SCHEDULE, head).axes if panel.images]
        return [torch.tensor(image.get_array().tolist()) for image in images]

    density, recall = shown(None)
    torch.testing.assert_close(density, torch.tensor([[1, 0.25, 0.25], [0.625] * 3]))
    torch.testing.assert_close(recall, torch.tensor([[1, 0.85, 0.85], [0.95] * 3]))
    torch.testing.assert_close(shown(1)[0], torch.tensor([[1, 0.25, 0.25], [0.25, 1, 1]]))


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("s.json --head 1", 0, "density: 56.2%"),
        ("s.json --head 2", 2, "less than 2"),
        ("s.json window=3x3x3", 2, "takes no NAME=VALUE"),
        ("missing.json", 2, "cannot read the schedule missing.json"),
    ],
)
def test_show(words, code, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    SCHEDULE.save("s.json")
    with pytest.raises(SystemExit) as stop:
        cli.main(["show", *words.split(), "-o", "s.png"])
    assert (stop.value.code or 0, Path("s.png").exists()) == (code, not code)
    assert said in "".join(capsys.readouterr())


def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", "--steps", "2"])
    runpy.run_path(str(ROOT / "examples" / "sparse_diffusers.py"), run_name="__main__")
    assert capsys.readouterr().out.count("differ from the dense ones") == 2
    assert Schedule.load("schedule.json").density < 0.6


def test_the_benchmark():
    script = runpy.run_path(str(ROOT / "benchmarks" / "diffusers_step.py"))
    config = {"num_layers": 1, "num_attention_heads": 1, "ffn_dim": 8}
    race = script["Race"](script["Workload"]("Wan", config, (2, 4, 4), (1, 2, 2), SMALL, 4), "cpu")
    assert "density 12.5%" in race.report([race.round()])


def test_the_plans_of_a_long_schedule_stay_cached():
    """HunyuanVideo's 50 steps of 60 layers, each with windows of its own."""
    plans = type(planning.plans)()
    for key in range(50 * 60):
        plans.put(key, "plan")
    assert all(plans.get(key) for _ in range(2) for key in range(50 * 60))
