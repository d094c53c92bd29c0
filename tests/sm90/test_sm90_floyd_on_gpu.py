"""The small-graph kernels at every size that they are compiled for, and under load.

The `alone` test suits compute-sanitizer.
"""

import pytest
import torch
from hopper import DTYPES, ON_HOPPER, assert_conforms

import attn_dispatch as ad
from attn_dispatch.testing import Cell, Maker, run_cell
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
    axes = {name: 3 if "ij" in name else 2 for name in floyd.NAMES[1:]}
    halves = [{name: call[name].chunk(2, axis)[n] for name, axis in axes.items()} for n in (0, 1)]
    first, second = (ad.backward("floyd", out, **call | half, **merged) for half in halves)
    rounding = 4 * torch.finfo(out.dtype).eps * float(whole[0].abs().max())
    torch.testing.assert_close(first[0] + second[0], whole[0], rtol=0, atol=rounding)
    for n, axis in enumerate(axes.values(), 1):
        torch.testing.assert_close(torch.cat([first[n], second[n]], axis), whole[n])


def test_a_few_saturated_rows_with_dropout():
    """On a GPU this seed gives two graphs of two visible nodes, with large keys."""
    outcome = run_cell(Cell("floyd", "random_498", "sm90", "cuda", "bfloat16", "backward"))
    assert outcome.status == "passed", outcome.reason


def one_pivot(dtype):
    """Every weight is 1, and the output is `v_ij`."""
    call = floyd.operands(Maker(getattr(torch, dtype), "cuda"), 8, 2, 5, 7, 1)
    return call | {"v_jk": torch.zeros_like(call["v_jk"])}


@DTYPES
def test_the_dropout_scale_is_not_rounded(dtype):
    call = one_pivot(dtype)
    out = ad.floyd(**call, dropout_p=0.15, backend="sm90")
    scaled = (call["v_ij"].float() * (1 / 0.85)).to(out.dtype)
    assert out.any()
    assert torch.equal(out, scaled * out.any(-1, keepdim=True))


@DTYPES
@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_a_lone_pivots_gradient_cancels_before_it_is_rounded(dtype, dropout_p):
    _, *grads = step(one_pivot(dtype), dropout_p=dropout_p)
    for name, grad in zip(floyd.NAMES, grads, strict=True):
        assert name.startswith("v") or grad.abs().max() < 1e-3, name


def test_weights_gradients_may_span_all_of_fp16():
    call = floyd.operands(Maker(torch.float16, "cuda"), 1, 1, 1, 1, 2, std=0.1)
    call["v_jk"].zero_()
    call["v_ij"][..., 0, :], call["v_ij"][..., 1, :] = 30, -30
    call["bias"] = torch.tensor([2.0, 0.0], device="cuda")
    grad_out = torch.full_like(call["q"], 60_000 / 30 / call["q"].shape[-1])
    leaves = [call[name].requires_grad_() for name in floyd.NAMES]
    got, wanted = (
        torch.autograd.grad(ad.floyd(**call, backend=backend), leaves, grad_out)
        for backend in ("sm90", "reference")
    )
    torch.testing.assert_close(got, wanted, rtol=0.01, atol=2)


def test_lengths_out_of_range_are_clamped():
    call = floyd.projected(Maker(torch.float16, "cuda"), 3, 2, 20, 64)
    wild = torch.tensor([-7, 0, 2**40 + 3, 0, 21, 0], device="cuda")[::2]
    assert all(map(torch.equal, step(call, lengths=wild), step(call, lengths=[0, 20, 20])))


def test_a_scaled_loss_on_the_lse_does_not_overflow_fp16():
    call = floyd.projected(Maker(torch.float16, "cuda"), 1, 2, 8, 64, std=0.5)
    out, lse = ad.floyd(**call, return_lse=True, backend="sm90")
    given = {"out": out, "lse": lse, "grad_lse": torch.full_like(lse, 65536)}
    got, wanted = (
        ad.backward("floyd", torch.zeros_like(out), **call, **given, backend=backend)
        for backend in ("sm90", "reference")
    )
    torch.testing.assert_close(got, wanted, rtol=0, atol=30)


@pytest.mark.parametrize("nodes", [3, 37, 53, 64])
def test_tiny_kernels_alone_keep_padding_out(nodes):
    call = padded_batch(Maker(torch.bfloat16, "cuda"), nodes, head_size=72)
    assert call["q"].isnan().any()
    assert all(result.isfinite().all() for result in step(call))


@pytest.mark.parametrize(("nodes", "dtype"), [(28, torch.bfloat16), (41, torch.float16)])
def test_a_learned_bias_trains_through_tritons_backward(nodes, dtype):
    call = padded_batch(Maker(dtype, "cuda"), nodes)

    def train(dtype, backend):
        values = {name: call[name].to(dtype).requires_grad_() for name in (*floyd.NAMES, "bias")}
        choice = ad.explain("floyd", **call | values, backend=backend)
        torch.manual_seed(0)
        out = ad.floyd(**call | values, backend=backend)
        grads = torch.autograd.grad(out, list(values.values()), out.detach())
        return (choice.forward.backend, choice.backward.backend), (out.detach(), *grads)

    backends, found = train(dtype, "sm90,triton")
    assert backends == ("sm90", "triton")
    for result, exact in zip(found, train(torch.float64, "reference")[1], strict=True):
        assert (result - exact).norm() <= 2 * torch.finfo(dtype).eps * exact.norm()
