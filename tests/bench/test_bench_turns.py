"""The workloads whose contenders take turns with dense attention."""

import dataclasses

import pytest

from attn_dispatch.bench import plan, timing
from attn_dispatch.bench.measure import measure
from attn_dispatch.bench.peers import PEERS
from attn_dispatch.bench.peers.base import Runner
from attn_dispatch.bench.workloads import WORKLOADS

TINY = ["canvas=3x5x7", "tile=1x2x2", "windows=1x1x3", "text=4", "head_size=8"]
TOKENS = 3 * 5 * 7 + 4


def tiny_job(*only):
    workloads = plan.choose_workloads("cpu", ["sliding_tile"], ["video"], settings=TINY)
    [job] = plan.make_jobs(workloads, "cpu", only)
    return job


@pytest.fixture
def replace_dense(monkeypatch):
    """Puts `wrap(forward)` in the place of the dense yardstick's forward."""
    peer = PEERS["sliding_tile", "dense-sdpa"]

    def install(wrap):
        changed = dataclasses.replace(
            peer, prepare=lambda args: Runner(lambda: wrap(peer.prepare(args).forward))
        )
        monkeypatch.setitem(PEERS, (peer.op, peer.name), changed)

    return install


@pytest.mark.parametrize(("mode", "passes"), [("forward", 1), ("train", 3.5)])
def test_dense_attention_is_checked_and_counted_as_dense(mode, passes):
    ours, alias, dense = measure(tiny_job(), mode, 0.001)
    assert (ours.contender, alias.chose, alias.ms) == ("reference", "reference", None)
    assert dense.flops == passes * 4 * 2 * TOKENS**2 * 8 > 4 * ours.flops
    assert ours.ms and dense.ms and ours.peak_bytes and 0 < dense.error < 1e-5


def test_a_wrong_or_declining_contender_leaves_the_others_their_figures(replace_dense):
    replace_dense(lambda forward: 2 * forward())
    rows = measure(tiny_job("sm90", "reference", "dense-sdpa"), "forward", 0.001)
    assert [(row.status, row.ms is not None) for row in rows] == [
        ("declined", False),
        ("ok", True),
        ("failed", False),
    ]


def test_a_long_dense_step_runs_once_for_its_check_and_once_in_each_turn(replace_dense):
    runs = []
    replace_dense(lambda forward: runs.append(1) or forward())
    for seconds in (None, 1e-9):
        measure(tiny_job(), "train", seconds)
    assert len(runs) == 4


def test_steps_take_turns():
    log = []
    timing.medians_in_turns([lambda: log.append("a"), lambda: log.append("b")], "cpu", 1e-9)
    assert "".join(log) == "ababab"


def test_real_sizes_are_ragged_views():
    real = [workload for workload in WORKLOADS["cuda"] if "dense-cudnn" in workload.peers]
    assert len(real) == 5 and all(workload.in_turns for workload in real)
    for workload in real:
        shape = workload.shape
        args = shape.spec.normalize(**shape.inputs("meta"))
        assert any(size % side for size, side in zip(args.canvas, args.tile, strict=True))
        assert args.q.transpose(1, 2).is_contiguous()
        assert shape.upstream("meta", args.q).stride() == args.q.stride()
        assert (args.window[0] == args.tile_counts) == workload.name.endswith("-full")
        assert ("cudnn-sparse" in workload.peers) != workload.name.endswith("-full")
