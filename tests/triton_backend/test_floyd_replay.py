"""Repeated calls launch by address. That must give what the first call gave."""

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.testing import Maker
from attn_dispatch.testing.cases.floyd import operands
from attn_dispatch_triton.floyd.pipeline import Buffer, Pipeline


class Recorder:
    """A launch that notes its addresses, and which way they came."""

    def __init__(self):
        self.calls, self.direct = [], None

    def __call__(self, *tensors):
        self.tensors = tensors
        self.calls.append(("tensors", [None if t is None else t.data_ptr() for t in tensors]))
        self.direct = lambda addresses: self.calls.append(("addresses", list(addresses)))


def test_addresses_lie_as_the_views_do():
    launch, values = Recorder(), torch.zeros(64, dtype=torch.bfloat16)
    buffers = {
        "a": Buffer(70, torch.float16),
        "b": Buffer(70, torch.bfloat16, over="a"),
        "c": Buffer(3, torch.float32),
    }
    pipeline = Pipeline("x y", values.dtype, buffers, [(launch, "a b c None y x")])
    for x in (values, values[8:], values[1:]):
        pipeline((x, None))
        a, b, c, *rest = launch.calls[-1][1]
        assert (b - a, c - a, rest) == (0, 256, [None, None, x.data_ptr()])
    assert [way for way, _ in launch.calls] == ["tensors", "addresses", "tensors"]
    assert [(t.numel(), t.dtype) for t in launch.tensors[:3]] == [b[:2] for b in buffers.values()]


def shifted(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


def transposed(tensor):
    return tensor.transpose(2, 3).contiguous().transpose(2, 3)


def strided(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_layouts_and_alignments_may_change_between_calls(dtype):
    make = Maker(dtype, "cuda")
    values = list(operands(make, 2, 2, 37, 41, 45).values())
    upstream = make.randn(2, 2, 37, 41, 64)

    def step(input_view, upstream_view):
        leaves = [input_view(tensor).detach().requires_grad_() for tensor in values]
        out = ad.call("floyd", *leaves, backend="triton")
        return out, *torch.autograd.grad(out, leaves, upstream_view(upstream))

    views = (shifted, torch.clone, transposed, strided)
    first = step(shifted, shifted)
    for input_view in views * 2:
        for upstream_view in views * 2:
            assert all(map(torch.equal, step(input_view, upstream_view), first))
