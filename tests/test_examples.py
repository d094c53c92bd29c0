import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"


def load(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("shortest_paths --nodes 4 --steps 5", "of the variance"),
        ("video_block --canvas 2 5 6 --steps 2", "step 1: loss"),
        ("vision_longformer --side 9 --window 4 --steps 2", "step 1, a random neighbour: loss"),
        ("decode_loop --prompt 64 --steps 12", "tensor([["),
    ],
)
def test_runs_as_a_script(command, printed, monkeypatch, capsys):
    name, *options = command.split()
    monkeypatch.setattr(sys, "argv", [name, *options])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out


def test_shortest_paths_are_learnt_from_other_edges():
    example = load("shortest_paths")
    explained = example["main"](nodes=6, steps=150)
    # The best that a model can do without attention: the mean distance for an edge's own length.
    lengths, real, distances = example["random_graphs"](2000, 6, torch.device("cpu"))
    bins, distances = (lengths[real] * 20).ceil().long(), distances[real]
    means = bins.bincount(distances) / bins.bincount()
    left_without_attention = (distances - means[bins]).var() / distances.var()
    assert 1 - explained < left_without_attention / 2


def test_video_block_learns():
    losses = load("video_block")["main"](canvas=(2, 5, 6), width=128, steps=30)
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.gpu
def test_decoding_under_a_graph_gives_the_eager_tokens():
    main = load("decode_loop")["main"]
    replayed, eager = (main(prompt=64, steps=12, eager=eager) for eager in (False, True))
    assert torch.equal(replayed, eager)
    assert len(set(eager[2].tolist())) > 1
