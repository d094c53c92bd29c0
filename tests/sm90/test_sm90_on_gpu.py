"""The pipelines under load: many items to a block, long and uneven lists, repeated runs.

The `tiny` tests suit compute-sanitizer. Under racecheck the plain formula crashes it, so that takes
the `alone` tests.
"""

import pytest
import torch
from hopper import DTYPES, ON_HOPPER, SCHEDULES, assert_conforms, need_memory, ragged_tiles

import attn_dispatch as ad
from attn_dispatch.testing import Maker
from attn_dispatch.testing.cases._common import far_apart
from attn_dispatch.testing.cases.sliding_tile import video
from attn_dispatch_sm90.limits import MAX_RAGGED_TOKENS

pytestmark = ON_HOPPER

HEAD_SIZES = pytest.mark.parametrize("head_size", [64, 128])


@SCHEDULES
@DTYPES
@HEAD_SIZES
def test_more_items_than_multiprocessors(op, load, dtype, head_size):
    assert_conforms(op, lambda make: load(make, head_size), dtype)


@SCHEDULES
@HEAD_SIZES
def test_tiny(op, load, head_size):
    assert_conforms(op, lambda make: load(make, head_size, 2, 6), "bfloat16")


@SCHEDULES
@HEAD_SIZES
def test_tiny_kernels_alone_keep_padding_out(op, load, head_size):
    call = load(Maker(torch.bfloat16, "cuda"), head_size, 2, 6)
    q = call["q"].requires_grad_()
    out = ad.call(op, **call, backend="sm90")
    out.backward(torch.ones_like(out))
    assert call["k"].isnan().any()
    assert out.isfinite().all() and q.grad.isfinite().all()


@SCHEDULES
@HEAD_SIZES
def test_200_forwards_are_bit_equal(op, load, head_size):
    call = load(Maker(torch.bfloat16, "cuda"), head_size) | {"return_lse": True, "backend": "sm90"}
    first = ad.call(op, **call)
    for _ in range(200):
        assert all(map(torch.equal, ad.call(op, **call), first))


@pytest.mark.parametrize("canvas", [(4, 4, 12), (3, 5, 11)])
def test_the_windows_of_many_heads_replay_in_a_graph(canvas):
    windows = [(1, 1, 1), (1, 2, 1), (1, 1, 3)] * 90

    def build(make):
        return video(make, canvas, (4, 4, 4), windows, "raster", heads=len(windows))

    assert_conforms("sliding_tile", build, "float16", replay=True)


@HEAD_SIZES
@DTYPES
@pytest.mark.parametrize("rise", [0.002, 0.05, 1.0])
def test_scores_that_rise_from_key_to_key(head_size, dtype, rise):
    def build(make):
        call = video(make, (1, 9, 71), (1, 9, 71), (1, 1, 1), "raster", head_size=head_size)
        call["q"][..., 0] = torch.linspace(-1, 1, 639)
        call["k"][..., 0] = torch.arange(639) * rise * head_size**0.5
        return call

    assert_conforms("sliding_tile", build, dtype)


@pytest.mark.parametrize("stored", [(1, 1, 300), (2, 1, 300), (1, 4, 300), (2, 4, 1)])
def test_expanded_tensors_are_packed(stored):
    def build(make):
        call = video(make, (3, 10, 10), (2, 4, 4), (1, 1, 3), "raster", batch=2, heads=4)
        return call | {"k": make.randn(*stored, 64).expand(2, 4, 300, 64)}

    def expanded(grad_out):
        return grad_out[tuple(map(slice, stored))].expand_as(grad_out)

    assert_conforms("sliding_tile", build, "float16", grad_out=expanded)


@SCHEDULES
@HEAD_SIZES
def test_no_weight_exceeds_one_in_the_backward(op, load, head_size):
    call = load(Maker(torch.bfloat16, "cuda"), head_size, 2, 6)
    call["q"] *= 10_000
    call["k"] *= 10_000
    out = ad.call(op, **call | {"v": call["v"].requires_grad_()}, backend="sm90")
    (grad_v,) = torch.autograd.grad(out, call["v"], torch.ones_like(out))
    # A value's gradient is then the sum of its weights, over the queries of all heads.
    assert 0.5 < grad_v.max() <= out[0, :, :, 0].numel()


def test_ragged_offsets_past_2_to_the_31():
    assert_conforms("sliding_tile", lambda make: far_apart(ragged_tiles(make, 64, 2, 6)), "float16")


def test_packed_copies_past_2_to_the_31_elements():
    need_memory(55)
    call = ragged_tiles(Maker(torch.float16, "cuda"), 128, 2, 6)
    call |= {name: call[name].expand_as(call["q"]) for name in "kv"}

    def last_entry(batch):
        values = {name: call[name].repeat(batch, 1, 1, 1).requires_grad_() for name in "qkv"}
        out = ad.sliding_tile(**call | values, backend="sm90")
        grads = torch.autograd.grad(out, list(values.values()), out.detach())
        return [result[-1].detach().clone() for result in (out, *grads)]

    batch = 2**31 // call["q"].numel() + 9
    torch.testing.assert_close(last_entry(batch), last_entry(1), rtol=2e-3, atol=2e-3)


def test_the_longest_ragged_sequence():
    need_memory(30)
    canvas, tile, text = (255, 256, 257), (4, 8, 8), 256
    t, h, w = (
        torch.arange(size, device="cuda") // side for size, side in zip(canvas, tile, strict=True)
    )
    # Equal within a tile, and so their own mean there.
    marks = ((5 * t[:, None, None] + 3 * h[:, None] + w) % 11).flatten().half()
    v = torch.cat([marks.new_zeros(text), marks]).view(1, 1, -1, 1).repeat(1, 1, 1, 64)
    assert v.shape[2] == MAX_RAGGED_TOKENS
    q = torch.zeros_like(v)
    options = {"canvas": canvas, "tile": tile, "window": (1, 1, 1), "order": "raster"}
    options |= {"text_len": 0, "text_first": True, "backend": "sm90"}
    out = ad.sliding_tile(q, q, v.requires_grad_(), **options)
    (grad_v,) = torch.autograd.grad(out, v, v.detach())
    for result in out.detach(), grad_v:
        assert (result[0, 0, text:] - marks[:, None]).abs().max() < 0.05
