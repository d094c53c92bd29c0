"""The reference backend gives the same results however small its blocks, and keeps them small."""

import pytest
import torch
from helpers import OPS, LargestTensor

from attn_dispatch._runtime.binding import Call
from attn_dispatch._runtime.planning import find_plan
from attn_dispatch._select import override, registry
from attn_dispatch.testing import Cell, Maker, cells, run_cell
from attn_dispatch.testing.cases import floyd, sliding_chunk_2d, sliding_tile, split_k
from attn_dispatch_reference import floyd as floyd_kernels
from attn_dispatch_reference import split_k_chunks as split_k_kernels
from attn_dispatch_reference import tiled as tiled_kernels

KERNELS = (floyd_kernels, split_k_kernels, tiled_kernels)


@pytest.mark.parametrize("op", OPS)
def test_many_small_blocks(op, monkeypatch):
    for module in KERNELS:
        monkeypatch.setattr(module, "max_scores", lambda device: 400 if op == "floyd" else 3000)
    matrix = cells(backend="reference", device="cpu", op=op, quick=True)
    outcomes = [run_cell(cell) for cell in matrix if cell.dtype == "float64"]
    assert {(outcome.status, outcome.reason) for outcome in outcomes} == {("passed", "")}


LARGE = {
    "floyd": lambda m: floyd.operands(m, 1, 1, 200, 200, 200, 4),
    "block_sparse": lambda m: m.qkv(1, 1, 4096, 4) | {"block_mask": m.chance(1, 64, 64)},
    "sliding_tile": lambda m: sliding_tile.video(
        m, (8, 16, 32), (8, 8, 8), (1, 2, 3), "raster", text=700, head_size=4
    ),
    "sliding_chunk_2d": lambda m: sliding_chunk_2d.image(
        m, (90, 90), 8, "exact", num_global=300, head_size=4
    ),
    "split_k": lambda m: split_k.cache(m, 30000, [30000], queries=64, head_size=4),
}


def largest_tensor(op, call, gradients):
    plan = find_plan(Call(registry.op_spec(op), call, gradients), override.conditions("reference"))
    args = plan.args(tuple(call.values()))
    with LargestTensor() as largest:
        result = plan.forward(args)
        plan.backward(args, result, result.out, None)
    return largest, plan.spec.flops(args)


@pytest.mark.parametrize("op", OPS)
def test_no_tensor_grows_with_the_score_matrix(op):
    largest, flops = largest_tensor(op, LARGE[op](Maker(torch.float32, "cpu")), ("q",))
    assert 2**19 < largest.elements <= 2**20 < flops / 32 / 3


def test_padded_nodes_cost_a_cpu_nothing():
    call = floyd.operands(Maker(torch.float32, "cpu"), 1, 1, 40, 40, 40, 2)
    largest, _ = largest_tensor("floyd", call | {"lengths": [10]}, ("q",))
    assert largest.elements == call["q"].numel() < 40**3 / 10


def test_a_long_prefill_goes_in_blocks_of_queries():
    make = Maker(torch.float32, "cpu")
    call = make.qkv(1, 2, 3000, 4) | {"bias": make.randn(3000), "sinks": make.randn(2)}
    largest, _ = largest_tensor("split_k", call | {"softcap": 3.0}, ("q", "bias", "sinks"))
    assert 2**19 < largest.elements <= 2**20


def test_an_fp8_cache_is_never_expanded_whole():
    call = split_k.quantized(split_k.cache(Maker(torch.float16, "cpu"), 2**16, [2**16]), 0.5, 2.0)
    largest, _ = largest_tensor("split_k", call, ("q",))
    assert largest.bytes <= call["k"].nbytes


@pytest.mark.parametrize("case", ["window_prefill", "everything", "everything_fp8", "bias_queries"])
def test_blocks_of_single_queries(case, monkeypatch):
    monkeypatch.setattr(split_k_kernels, "max_scores", lambda device: 1000)
    outcome = run_cell(Cell("split_k", case, "reference", "cpu", "float32", "backward"))
    assert (outcome.status, outcome.reason) == ("passed", "")
