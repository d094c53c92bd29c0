"""What the suite's own cases leave unchecked of the real library."""

import pytest
import torch
from cudnn_cases import CASES, run_widened

import attn_dispatch as ad
from attn_dispatch.testing import Maker

pytestmark = pytest.mark.gpu
VIDEO = {"canvas": (5, 12, 20), "tile": (2, 8, 8), "window": (1, 1, 3), "order": "raster"}


@pytest.fixture(autouse=True)
def needs_the_library():
    if reason := next(record.reason for record in ad.backends() if record.name == "cudnn"):
        pytest.skip(reason)


@pytest.mark.parametrize(("op", "name"), [key for key in CASES if "head_size" not in key[1]])
def test_the_cases_at_head_size_128(op, name):
    direction = "forward" if CASES[op, name].forward_only else "backward"
    outcome = run_widened(op, name, "cuda:0", direction)
    if outcome.status == "declined":  # test_cudnn_limits.py holds the refusals.
        pytest.skip(outcome.reason)
    assert outcome.status == "passed", outcome.reason


def step(function, qkv, **options):
    out = function(*qkv, **options)
    return [t.detach().clone() for t in (out, *torch.autograd.grad(out, qkv, qkv[0].detach()))]


def assert_close(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert (a - b).float().norm() < 0.01 * b.float().norm()


def fresh(heads, tokens, **options):
    shapes = Maker(torch.bfloat16, "cuda").qkv(1, heads, tokens, 128, **options).values()
    return [torch.randn_like(t).requires_grad_() for t in shapes]


def test_inductor_replays_both_directions_without_a_wait():
    def layer(q, k, v, backend="cudnn,triton"):
        return ad.call("sliding_tile", q * 2, k, v, **VIDEO, text_len=5, backend=backend) / 2

    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        qkv = fresh(2, 1209)
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(step(compiled, qkv), step(layer, qkv, backend="triton"))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    step(layer, qkv)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(layer, qkv)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("block", [64, 128])
def test_the_backward_for_many_blocks(block):
    """From 1,024 key blocks it pairs them, and it shares out long columns."""
    blocks, make = 520, Maker(torch.bfloat16, "cuda")
    qkv, mask = fresh(4, blocks * block - 3, kv_heads=2), make.chance(4, blocks, blocks, p=0.01)
    sizes = make.permutation(blocks) % (block + 1)
    padding = (torch.arange(block, device="cuda") >= sizes[:, None]).flatten()[:-3]
    for tensor in qkv[1:]:
        tensor.detach()[:, :, padding] = torch.nan
    call = {"block_mask": mask, "kv_block_sizes": sizes, "block_size": block}
    got, expected = (
        step(ad.block_sparse, qkv, **call, backend=names) for names in ("cudnn,triton", "triton")
    )
    assert_close(got, expected)
