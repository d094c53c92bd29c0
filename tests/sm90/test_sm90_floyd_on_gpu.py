"""The small-graph kernels at every size that they are compiled for, and under load.

The `alone` test suits compute-sanitizer.
"""

import pytest
import torch
from hopper import DTYPES, ON_HOPPER, assert_conforms

import attn_dispatch as ad
from attn_dispatch.testing import Maker
from attn_dispatch.testing.cases import floyd

pytestmark = ON_HOPPER

ONE_OF_EACH_KERNEL = pytest.mark.parametrize("nodes", [1, 16, 17, 31, 40, 41, 56, 64])


def padded_batch(make, nodes, head_size=64, batch=4):
    lengths = make.ints([nodes, 0, nodes // 2, max(nodes - 3, 1)] * (batch // 4))
    call = floyd.projected(make, batch, 2, nodes, head_size)
    call |= {"mask": make.chance(batch, 1, nodes, nodes, nodes, p=0.8), "dropout_p": 0.1}
    call |= {"bias": make.randn(2, nodes, 1, nodes), "softcap": 10.0}
    return floyd.with_lengths(call, lengths)


def step(call, **changes):
    call = call | changes
    values = {name: call[name].detach().requires_grad_() for name in floyd.NAMES}
    torch.manual_seed(0)
    out = ad.floyd(**call | values, backend="sm90")
    return out.detach(), *torch.autograd.grad(out, list(values.values()), out.detach())


@ONE_OF_EACH_KERNEL
@DTYPES
def test_plain(nodes, dtype):
    assert_conforms("floyd", lambda make: floyd.projected(make, 2, 3, nodes, 64), dtype)


@ONE_OF_EACH_KERNEL
@DTYPES
def test_every_option(nodes, dtype):
    traits = {"frozen": ["bias"], "lse_gradient": True, "padded_queries": floyd.padded_pairs}
    assert_conforms("floyd", lambda make: padded_batch(make, nodes), dtype, **traits)


@pytest.mark.parametrize("head_size", [8, 24, 32, 40, 72, 96, 128, 200, 256])
def test_head_sizes(head_size):
    assert_conforms("floyd", lambda make: floyd.projected(make, 1, 2, 27, head_size), "float16")


@pytest.mark.parametrize("sizes", [(1, 64, 9), (64, 1, 9), (3, 5, 64), (50, 21, 1), (21, 50, 37)])
@pytest.mark.parametrize("length", [64, 12])
def test_warps_without_a_row_or_a_column(sizes, length):
    def build(make):
        return floyd.with_lengths(floyd.operands(make, 2, 2, *sizes), make.ints([length, 2]))

    assert_conforms("floyd", build, "float16", padded_queries=floyd.padded_pairs)


@pytest.mark.parametrize("nodes", [24, 40, 53])
def test_many_clusters_repeat_bit_for_bit(nodes):
    call = padded_batch(Maker(torch.bfloat16, "cuda"), nodes, batch=200)
    first = step(call)
    for _ in range(50):
        assert all(map(torch.equal, step(call), first))
    start = {name: call[name][:4] for name in (*floyd.NAMES, "mask", "lengths")}
    assert all(torch.equal(a[:4], b) for a, b in zip(first, step(call, **start), strict=True))


@DTYPES
def test_a_backward_over_some_pivots_takes_the_merged_result(dtype):
    call = floyd.operands(Maker(getattr(torch, dtype), "cuda"), 1, 2, 9, 9, 40)
    out, lse = ad.floyd(**call, return_lse=True, backend="sm90")
    merged = {"out": out, "lse": lse, "backend": "sm90"}
    whole = ad.backward("floyd", out, **call, **merged)
    half = {name: call[name].narrow(3 if "ij" in name else 2, 0, 20) for name in floyd.NAMES[1:]}
    part = ad.backward("floyd", out, **call | half, **merged)
    torch.testing.assert_close(part[1:3], tuple(grad[:, :, :, :20] for grad in whole[1:3]))
    torch.testing.assert_close(part[3:], tuple(grad[:, :, :20] for grad in whole[3:]))


@pytest.mark.parametrize("nodes", [9, 37, 64])
def test_tiny_kernels_alone_keep_padding_out(nodes):
    call = padded_batch(Maker(torch.bfloat16, "cuda"), nodes, head_size=72)
    assert call["q"].isnan().any()
    assert all(result.isfinite().all() for result in step(call))
