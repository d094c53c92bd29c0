"""Repeated calls launch by address. That must give what the first call gave."""

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.bench.timing import captured
from attn_dispatch.testing import Maker
from attn_dispatch.testing.cases.floyd import operands
from attn_dispatch_triton.floyd.pipeline import ABSENT, Buffer, Operand, Pipeline, Stage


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
    shared = Buffer(70, torch.float16)
    buffers = [shared, Buffer(70, torch.bfloat16, over=shared), Buffer(3, torch.float32)]
    stage = Stage(launch, [*buffers, ABSENT, Operand(1), Operand(0)])
    pipeline = Pipeline(2, values.dtype, [stage])
    for x in (values, values[8:], values[1:]):
        pipeline((x, None))
        a, b, c, *rest = launch.calls[-1][1]
        assert (b - a, c - a, rest) == (0, 256, [None, None, x.data_ptr()])
    assert [way for way, _ in launch.calls] == ["tensors", "addresses", "tensors"]
    assert [(t.numel(), t.dtype) for t in launch.tensors[:3]] == [
        (b.size, b.dtype) for b in buffers
    ]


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


@pytest.mark.gpu
@pytest.mark.parametrize("bias_shape", [(2, 37, 1, 37), (37, 37)], ids=str)
def test_a_graph_replays_new_lengths_with_a_learned_bias(bias_shape):
    make = Maker(torch.bfloat16, "cuda")
    leaves = [*operands(make, 3, 2, 37, 37, 37).values(), make.randn(*bias_shape)]
    upstream, lengths = make.randn(3, 2, 37, 37, 64), make.ints([37, 37, 37])

    def step(lengths):
        *own, own_bias = fresh = [leaf.detach().requires_grad_() for leaf in leaves]
        out = ad.call("floyd", *own, bias=own_bias, lengths=lengths, backend="triton")
        return out, *torch.autograd.grad(out, fresh, upstream)

    replay = captured(lambda: step(lengths))
    # Values on the device are clamped.
    for given, meant in (([5, 0, 33], [5, 0, 33]), ([-4, 2**31 - 1, 17], [0, 37, 17])):
        lengths.copy_(torch.tensor(given))
        assert all(map(torch.equal, replay(), step(meant)))
