"""`neighbor` on a GPU: a new offset compiles nothing, waits for nothing and reaches a replay."""

import itertools

import pytest
import torch
from gpu_calls import gpu_call, step

pytestmark = pytest.mark.gpu

OP = "sliding_chunk_2d"
OFFSETS = list(itertools.product((-1, 0, 1), repeat=2))


def assert_identical(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_new_offsets_neither_compile_nor_synchronise():
    from triton import knobs

    call, compiled = gpu_call(OP, "triton", "neighbor"), []
    table = torch.tensor(OFFSETS, dtype=torch.int32, device="cuda")  # Its rows differ in alignment.
    forms = OFFSETS, list(table), list(table.cpu())
    for offsets in forms:
        step(OP, call | {"neighbor": offsets[0]})
    with knobs.runtime.scope():
        knobs.runtime.jit_cache_hook = lambda **details: compiled.append(details["repr"])
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = [[step(OP, call | {"neighbor": one}) for one in form] for form in forms]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert compiled == []
    assert_identical(results[1:], [results[0]] * 2)


def test_a_replay_reads_and_clamps_the_offset():
    call = gpu_call(OP, "triton", "neighbor")
    step(OP, call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(OP, call)
    for offset in OFFSETS:
        call["neighbor"].copy_(torch.tensor(offset) * 1000)
        graph.replay()
        assert_identical(replayed, step(OP, call | {"neighbor": offset}))
