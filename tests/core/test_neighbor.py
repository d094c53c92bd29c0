"""`neighbor` is a run-time value: a new one needs no new plan and no new graph."""

import io
import itertools

import pytest
import torch
from helpers import backend, kernel, leaves, sample
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import attn_dispatch as ad
from attn_dispatch._select import registry, selector
from attn_dispatch.testing import dense

OP = "sliding_chunk_2d"
OFFSETS = list(itertools.product((-1, 0, 1), repeat=2))


@pytest.fixture
def call():
    torch.compiler.reset()
    return sample(OP, "biases", torch.float64, grad=True)


def assert_equals_formula(out, call, offset):
    expected = dense(OP, **call, neighbor=offset)[0]
    got, wanted = (
        (o, *torch.autograd.grad(o.square().sum(), leaves(call))) for o in (out, expected)
    )
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("form", [tuple, list, torch.tensor])
def test_one_selection_serves_every_offset(call, form, monkeypatch):
    registry.changed()
    choose, choices = selector.choose, []
    monkeypatch.setattr(selector, "choose", lambda *a, **k: choices.append(a) or choose(*a, **k))
    outs = [ad.sliding_chunk_2d(**call, neighbor=form(offset)) for offset in OFFSETS * 2]
    assert len(choices) == 1
    for out, offset in zip(outs[9:], OFFSETS, strict=True):
        assert_equals_formula(out, call, offset)
    with pytest.raises(ad.InvalidInputError, match=r"`neighbor` is \(2, 0\)"):
        ad.sliding_chunk_2d(**call, neighbor=form((2, 0)))


def test_the_backward_keeps_the_offset_of_a_list_that_has_changed(call):
    offset = [1, -1]
    out = ad.sliding_chunk_2d(**call, neighbor=offset)
    offset[0] = 0
    assert_equals_formula(ad.sliding_chunk_2d(**call, neighbor=offset), call, (0, -1))
    assert_equals_formula(out, call, (1, -1))


@pytest.mark.parametrize(
    ("form", "dynamic", "graphs"), [(torch.tensor, None, 1), (tuple, True, 1), (tuple, None, 3)]
)
def test_new_offsets_compile_no_new_graph(call, form, dynamic, graphs):
    """By default Dynamo takes each int for a constant until it has seen it change."""
    counter = CompileCounterWithBackend("aot_eager")

    @torch.compile(backend=counter, fullgraph=True, dynamic=dynamic)
    def attend(neighbor):
        return ad.sliding_chunk_2d(**call, neighbor=neighbor)

    for offset in OFFSETS:
        assert_equals_formula(attend(form(offset)), call, offset)
    assert counter.frame_count == graphs


def test_a_saved_program_takes_the_offset_as_an_input(call):
    q, k, v = (call.pop(name).detach() for name in "qkv")
    options = {name: call[name] for name in ("grid", "window", "num_global")}

    class Attend(torch.nn.Module):
        def forward(self, q, k, v, neighbor):
            return ad.sliding_chunk_2d(q, k, v, **options, neighbor=neighbor)

    saved = io.BytesIO()
    torch.export.save(torch.export.export(Attend(), (q, k, v, torch.tensor([0, 1]))), saved)
    saved.seek(0)
    out = torch.export.load(saved).module()(q, k, v, torch.tensor([-1, 1]))
    torch.testing.assert_close(out, dense(OP, q, k, v, **options, neighbor=(-1, 1))[0])


def test_an_offset_that_cannot_be_read_counts_as_the_costliest():
    def flops(neighbor):
        q = torch.zeros(1, 1, 6 * 9, 4)
        with FlopCounterMode(display=False) as counter:
            ad.sliding_chunk_2d(q, q, q, grid=(6, 9), window=3, neighbor=neighbor)
        return counter.get_total_flops()

    most = max(map(flops, OFFSETS))
    with FakeTensorMode():
        assert flops(torch.zeros(2, dtype=torch.int64)) == most == 4 * 4 * 81 * (6 + 4)


def test_a_kernel_that_does_not_list_it_is_declined():
    call = sample(OP)
    with backend("older", kernel(OP, options={"mode", "num_global", "return_lse"})):
        assert ad.explain(OP, **call).backend == "older"
        with pytest.raises(ad.NoBackendError, match="neighbor"):
            ad.sliding_chunk_2d(**call, neighbor=(0, 0), backend="older")
