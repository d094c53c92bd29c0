"""Measuring: the inputs, the result check, the peers that run on a CPU, time and memory."""

import dataclasses
import sys

import pytest
import torch

from attn_dispatch.bench import shapes, timing, verify
from attn_dispatch.bench.measure import make_inputs, make_runner, measure
from attn_dispatch.bench.peers import PEERS, flex
from attn_dispatch.bench.peers.base import Runner
from attn_dispatch.bench.plan import Job
from attn_dispatch.bench.workloads import WORKLOADS, Workload
from attn_dispatch.ops import block_sparse, sliding_tile

SMALL = {"batch": 2, "heads": 2, "head_size": 8, "dtype": "fp32"}
FLOYD = shapes.Floyd(**SMALL, n=12, rows=9)
BLOCKS = shapes.BlockSparse(**SMALL, blocks=5, top_k=2, block_size=8, min_keys=2)
CHUNKS = shapes.SlidingChunk(**SMALL, grid=(12, 15), window=3)
TILES = shapes.SlidingTile(
    **SMALL,
    canvas=(3, 7, 8),
    tile=(1, 2, 2),
    windows=((1, 3, 1), (3, 1, 3)),
    text=3,
    order="raster",
)
DECODE = shapes.SplitK(**SMALL, queries=2, keys=40, ragged=True)


def job(shape, contender, **fields):
    return Job(Workload("test", shape), contender, "cpu", **fields)


@pytest.mark.parametrize(
    ("shape", "contender"),
    [
        (FLOYD, "reference"),
        (dataclasses.replace(FLOYD, dropout=0.15), "reference"),
        (dataclasses.replace(FLOYD, padded=True), "floydnet"),
        (dataclasses.replace(FLOYD, bias=True, min_nodes=5), "reference"),
        (dataclasses.replace(FLOYD, bias=True), "floydnet"),
        (dataclasses.replace(DECODE, window=9, softcap=2.0, bias=True, sinks=True), "reference"),
        (dataclasses.replace(DECODE, fp8=True, kv_heads=2, page_size=16), "reference"),
        (dataclasses.replace(CHUNKS, num_global=1, biases=True), "reference"),
        (dataclasses.replace(DECODE, page_size=16), "reference"),
        (shapes.SmoothVideo(**SMALL, canvas=(5, 4, 6), top_k=2), "reference"),
        *((shape, "masked-sdpa") for shape in (BLOCKS, TILES, CHUNKS, DECODE)),
    ],
)
def test_right_contenders_pass_the_check(shape, contender):
    if contender == "floydnet":
        pytest.importorskip("floydnet")
    [row] = measure(job(shape, contender), "train", None)
    assert (row.status, row.reason) == ("ok", None)


def with_wrong_gradient(out, v):
    return out + 0.01 * (v - v.detach()).mean(2, keepdim=True)


@pytest.mark.parametrize(
    ("spoil", "culprit"),
    [
        (lambda out, v: out * 1.001, "out"),
        (lambda out, v: out.flip(1), "out"),
        (lambda out, v: out.index_fill(2, torch.tensor([out.shape[2] - 1]), torch.nan), "out"),
        (with_wrong_gradient, "dv"),
    ],
)
def test_wrong_results_are_caught(spoil, culprit):
    right = job(BLOCKS, "reference")
    inputs = make_inputs(right, "train")
    forward = make_runner(right, "train", inputs).forward
    with pytest.raises(verify.WrongResultError, match=f"^{culprit} has"):
        verify.check(BLOCKS, inputs, Runner(lambda: spoil(forward(), inputs["v"])), gradients=True)


def test_dropout_that_is_left_out_is_caught():
    without = make_runner(job(FLOYD, "reference"), "forward", FLOYD.inputs("cpu"))
    shape = dataclasses.replace(FLOYD, dropout=0.15)
    with pytest.raises(verify.WrongResultError):
        verify.check(shape, shape.inputs("cpu"), without, gradients=False)


@pytest.mark.parametrize(
    ("shape", "option"),
    [
        (dataclasses.replace(FLOYD, bias=True), "bias"),
        (dataclasses.replace(FLOYD, min_nodes=5), "lengths"),
        (dataclasses.replace(DECODE, fp8=True, value_size=4), "v_scale"),
        (dataclasses.replace(DECODE, window=3), "window"),
        (dataclasses.replace(DECODE, sinks=True), "sinks"),
    ],
)
def test_an_option_that_is_left_out_is_caught(shape, option):
    inputs, own = shape.inputs("cpu"), job(shape, "reference")
    verify.check(shape, inputs, make_runner(own, "forward", inputs), gradients=False)
    without = make_runner(own, "forward", inputs | {option: None})
    with pytest.raises(verify.WrongResultError):
        verify.check(shape, inputs, without, gradients=False)


@pytest.mark.parametrize(("share", "status"), [(1, "ok"), (0, "failed")])
def test_a_replayed_training_step_must_equal_the_eager_one(monkeypatch, share, status):
    monkeypatch.setattr(timing, "captured", lambda step: lambda: [share * t for t in step()])
    workload = Workload("test", FLOYD, turns=True)
    [row] = measure(Job(workload, "reference", "cpu"), "train-replay", 0.001)
    assert (row.status, row.peak_bytes is not None) == (status, status == "ok")


def test_a_row_has_useful_flops_and_the_memory_of_its_results():
    [row] = measure(job(FLOYD, "reference"), "train", 0.001)
    assert row.flops == 3.5 * 8 * (2 * 2 * 9 * 12 * 12) * 8
    assert row.ms > 0 and row.repeats >= 3
    [idle] = measure(job(FLOYD, "no-op"), "train", 0.001)
    assert idle.peak_bytes == 4 * (2 * 2 * 12 * 8) * (4 * 9 + 2 * 12)


def test_peak_memory_is_not_the_sum_of_allocations():
    def step():
        for size in (1000, 3000, 2000):
            torch.empty(size, dtype=torch.uint8)

    assert timing.peak_bytes(step, "cpu") == 3000


def test_the_automatic_choice_is_timed_only_if_no_other_job_does():
    [alias] = measure(job(FLOYD, "auto", timed_backends=("reference",)), "forward", 0.001)
    [timed] = measure(job(FLOYD, "auto"), "forward", 0.001)
    assert (alias.chose, alias.ms, timed.chose) == ("reference", None, "reference")
    assert timed.ms > 0


@pytest.mark.parametrize("mode", ["host", "host-grad"])
def test_host_time_comes_with_both_yardsticks(mode):
    rows = measure(job(shapes.Floyd(n=2, head_size=2, dtype="fp32"), "auto"), mode, 0.001)
    assert [row.contender for row in rows if row.ms] == ["auto", "kernel+outputs", "kernel"]


def test_a_contender_without_a_figure_gives_its_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "floydnet", None)
    [missing] = measure(job(FLOYD, "floydnet"), "forward", 0.001)
    [declined] = measure(job(TILES, "fastvideo-sm90"), "train", 0.001)
    [refused] = measure(job(BLOCKS, "sm90"), "forward", 0.001)
    assert missing.status == "missing" and "floydnet" in missing.reason
    assert (declined.status, declined.reason) == ("declined", "it has no backward")
    assert refused.status == "declined" and refused.reason.startswith("runs on nvidia cuda sm_90")


def test_the_smooth_video_has_the_real_block_sizes_and_neighbours_that_agree():
    [smooth] = [workload.shape for workload in WORKLOADS["cuda"] if workload.name == "smooth"]
    inputs = dataclasses.replace(smooth, heads=1, head_size=32).inputs("cpu")
    sizes, mask = inputs["kv_block_sizes"], inputs["block_mask"][0, 0]
    assert (sizes.numel(), sizes.sum(), sizes.min()) == (624, 21 * 30 * 52, 8)
    assert mask.sum(-1).unique().tolist() == [125]
    # Random masks would share a fifth of their keys.
    assert (mask[1:] & mask[:-1]).sum() / mask[1:].sum() > 0.6


@pytest.fixture
def flex_mask(monkeypatch):
    """The BlockMask that a FlexAttention peer is given, and its runner in eager mode."""
    monkeypatch.setattr(flex, "compiled", lambda function: function)

    def prepare(shape, name="flex"):
        args = shape.spec.normalize(**shape.inputs("cpu"))
        runner = PEERS[shape.spec.name, name].prepare(args)
        return args, runner.forward.keywords["block_mask"], runner

    return prepare


def test_flex_block_masks_match_the_ops(flex_mask):
    args, mask, _ = flex_mask(BLOCKS)
    seen = block_sparse.visible(args, torch.arange(0, 40, 8))
    assert torch.equal(mask.to_dense().bool(), seen[..., ::8])

    tiles = dataclasses.replace(TILES, canvas=(4, 32, 24), tile=(4, 8, 8), text=128, order="tile")
    args, mask, _ = flex_mask(tiles)
    seen = sliding_tile.visible(args, torch.arange(0, args.q.shape[2], 128))
    assert torch.equal(mask.to_dense().bool(), seen[:1, ..., ::128])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", ["flex", "flex-chunked"])
def test_flex_computes_sliding_chunks_in_both_orders(flex_mask, name):
    *_, runner = flex_mask(CHUNKS, name)
    assert verify.check(CHUNKS, CHUNKS.inputs("cpu"), runner, gradients=False) < 1e-5
