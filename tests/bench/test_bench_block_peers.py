"""The patterns that the peers with lists of blocks are given."""

import json

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.bench import plan, results
from attn_dispatch.bench.measure import measure
from attn_dispatch.bench.peers import PEERS, blocks, cudnn
from attn_dispatch.bench.peers.base import DeclinedError, Peer
from attn_dispatch.bench.shapes import BlockSparse, SlidingChunk, SlidingTile
from attn_dispatch.bench.workloads import Workload
from attn_dispatch.testing import dense

TILES = {"heads": 2, "head_size": 8, "canvas": (4, 8, 24), "windows": ((1, 1, 1), (3, 1, 3))}


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        (BlockSparse(heads=2, head_size=8, blocks=5, top_k=2, min_keys=9), 64),
        (SlidingTile(**TILES, tile=(2, 8, 8), text=128), 128),
        (SlidingTile(**TILES, tile=(2, 8, 8), text=64, text_first=True), 64),
        (SlidingTile(**TILES, tile=(1, 8, 8)), 64),
        (SlidingTile(**TILES, tile=(2, 8, 8), order="raster"), 128),
        (SlidingTile(**TILES, tile=(3, 6, 10), order="raster", text=77), 64),
        (SlidingTile(**TILES, tile=(4, 8, 7), order="raster", text=99, text_first=True), 128),
        (SlidingChunk(head_size=8, grid=(24, 32), window=8), 64),
    ],
)
def test_the_blocks_express_the_op(shape, size):
    inputs = shape.inputs("cpu")
    given = blocks.as_blocks(shape.spec.normalize(**inputs))
    assert given.size == size
    sizes = {} if given.valid_keys is None else {"kv_block_sizes": given.valid_keys}
    qkv = (t.double() for t in given.qkv)
    got, _ = dense("block_sparse", *qkv, given.chosen, block_size=size, **sizes)
    expected, _ = dense(shape.spec.name, **inputs | {name: inputs[name].double() for name in "qkv"})
    if given.order is not None:
        got = got[:, :, given.order.argsort()[: expected.shape[2]]]
    torch.testing.assert_close(got, expected)


def test_a_peer_trains_on_padded_tiles(monkeypatch):
    def prepare(args):
        given = blocks.as_blocks(args)
        options = {"block_size": given.size, "kv_block_sizes": given.valid_keys}
        return given.runner(lambda: ad.block_sparse(*given.qkv, given.chosen, **options))

    monkeypatch.setitem(PEERS, ("sliding_tile", "lists"), Peer("lists", "sliding_tile", prepare))
    shape = SlidingTile(**TILES, tile=(3, 6, 10), order="raster", text=7, heads_inside=True)
    [row] = measure(plan.Job(Workload("ragged", shape), "lists", "cpu"), "train", 0.01)
    assert row.ms and row.error < 0.01, row.reason


@pytest.mark.parametrize(
    "shape",
    [
        BlockSparse(block_size=32),
        SlidingTile(**TILES, tile=(2, 8, 8), text=77),
        SlidingChunk(window=7),
    ],
)
def test_a_pattern_that_is_not_whole_blocks_is_declined(shape):
    with pytest.raises(DeclinedError):
        blocks.as_blocks(shape.spec.normalize(**shape.inputs("meta")))


@pytest.mark.parametrize(
    ("major", "size", "top_k", "counted"),
    [(10, 128, 3, True), (10, 128, 2, False), (10, 64, 3, False), (9, 128, 3, False)],
)
def test_cudnn_is_told_lengths_that_it_takes(monkeypatch, major, size, top_k, counted):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    shape = BlockSparse(heads=1, head_size=8, blocks=5, top_k=top_k, block_size=size)
    pattern = cudnn._pattern(blocks.as_blocks(shape.spec.normalize(**shape.inputs("cpu"))))
    assert (pattern["q2k_block_nums"] is not None) == counted


def test_the_decoding_peer_answers_to_its_former_name(tmp_path):
    workloads = plan.choose_workloads("cuda", ["split_k"], ["long"])
    assert [job.contender for job in plan.make_jobs(workloads, "cuda", ["cudnn"])] == ["cudnn-sdpa"]
    assert all(name != "cudnn" for _, name in PEERS)

    rows = [results.Row(op, "w", "forward", "cudnn") for op in ("split_k", "block_sparse")]
    results.Results("cuda", "card", [], rows).save(path := tmp_path / "stored.json")
    assert json.loads(path.read_text())["rows"][0]["contender"] == "cudnn"
    assert [row.contender for row in results.load(path).rows] == ["cudnn-sdpa", "cudnn"]
