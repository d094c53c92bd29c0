"""The reference backward, after a forward that rounded otherwise or was merged with other keys."""

import math

import pytest
import torch
from helpers import OPS, leaves, sample

import attn_dispatch as ad
from attn_dispatch.testing import Maker, dense
from attn_dispatch.testing.cases.floyd import operands
from attn_dispatch_reference import split_k_chunks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def formula(op, call, grad_out, dtype):
    call = {
        name: value.detach().to(dtype).requires_grad_()
        if getattr(value, "requires_grad", 0)
        else value
        for name, value in call.items()
    }
    return torch.autograd.grad(dense(op, **call)[0], leaves(call), grad_out.to(dtype))


@torch.no_grad()
def offset(call, cancelling):
    """Add the same large term to every score; a cancelling one is taken off again at the end."""
    keys = call.get("k", call.get("k_ij"))
    call["q"][..., 0], keys[..., 0] = 256, -256
    if cancelling:
        call["q"][..., -1], keys[..., -1] = 256, 256
    if "k_jk" in call:
        call["k_jk"][..., 0] = call["k_jk"][..., -1] = 0


@pytest.mark.parametrize(
    ("dtype", "cancelling"), [(torch.float32, False), (torch.float32, True), (torch.float16, False)]
)
@pytest.mark.parametrize("op", OPS)
def test_after_tritons_forward_an_offset_of_all_keys_gets_no_gradient(op, dtype, cancelling):
    pytest.importorskip("triton")
    call = sample(op, dtype=dtype, grad=True, device=DEVICE) | {"scale": 0.1}
    offset(call, cancelling)
    grad_out = Maker(dtype, DEVICE).randn(*call["q"].shape)
    with torch.no_grad():
        out, lse = ad.call(op, **call, return_lse=True, backend="triton")
        grads = ad.backward(op, grad_out, **call, out=out, lse=lse, backend="reference")
    exact, plain = (formula(op, call, grad_out, d)[0] for d in (torch.float64, torch.float32))
    allowed = 2 * (plain - exact).abs().max() + 2 * torch.finfo(dtype).eps * exact.abs().max()
    assert (grads[0] - exact).abs().max() <= allowed


@pytest.mark.parametrize("op", OPS)
def test_saturated_weights_still_sum_to_one(op):
    pytest.importorskip("triton")
    call = sample(op, grad=True, device=DEVICE)
    with torch.no_grad():
        for name in {"q", "k", "k_ij", "k_jk"}.intersection(call):
            call[name] *= 3000
        out, lse = ad.call(op, **call, return_lse=True, backend="triton")
        grads = ad.backward(op, torch.ones_like(out), **call, out=out, lse=lse, backend="reference")
    assert grads[2].sum().item() == pytest.approx(out.numel(), rel=1e-5)


@pytest.mark.parametrize("op", OPS)
def test_a_merged_result_gives_this_parts_share_of_the_gradients(op):
    call = sample(op, dtype=torch.float64, grad=True)
    make = Maker(torch.float64, "cpu")
    part = dense(op, **call)
    # The other keys hold anything from nearly all of a row's weight to a millionth of it.
    other = make.randn(*part[0].shape), part[1].detach() + 5 * make.randn(*part[1].shape)
    out, lse = ad.merge(*zip(part, other, strict=True))
    upstream = make.randn(*out.shape), make.randn(*lse.shape)
    expected = torch.autograd.grad((out, lse), leaves(call), upstream)
    with torch.no_grad():
        grads = ad.backward(op, upstream[0], **call, out=out, lse=lse, grad_lse=upstream[1])
    torch.testing.assert_close(list(grads), list(expected))


def test_a_cache_in_many_chunks_has_the_same_gradients(monkeypatch):
    monkeypatch.setattr(split_k_chunks, "max_scores", lambda device: 1000)
    call = sample("split_k", "left_padding", torch.float64, grad=True)
    grad_out = torch.randn_like(call["q"])
    grads = torch.autograd.grad(ad.call("split_k", **call), leaves(call), grad_out)
    torch.testing.assert_close(grads, formula("split_k", call, grad_out, torch.float64))


def test_a_row_of_huge_finite_biases_has_a_normalised_gradient():
    call = operands(Maker(torch.float32, "cpu"), 1, 1, 2, 3, 5)
    out = ad.floyd(
        **call | {"v_ij": call["v_ij"].requires_grad_()}, bias=torch.full((5,), -1e9)
    ).sum()
    (grad,) = torch.autograd.grad(out, call["v_ij"])
    assert grad.sum().item() == pytest.approx(math.prod(call["q"].shape))


@pytest.mark.parametrize("op", OPS)
def test_other_keys_count_when_the_lse_hides_their_weight_but_their_values_are_large(op):
    call, exact = (sample(op, dtype=dtype, grad=True) for dtype in (torch.float32, torch.float64))
    make = Maker(torch.float64, "cpu")
    part = dense(op, **exact)
    other = 1e5 * make.randn(*part[0].shape), part[1].detach() - 14
    out, lse = ad.merge(*zip(part, other, strict=True))
    grad_out = make.randn(*out.shape)
    expected = torch.autograd.grad(out, leaves(exact), grad_out)
    with torch.no_grad():
        grads = ad.backward(op, grad_out.float(), **call, out=out.float(), lse=lse.float())
    torch.testing.assert_close(list(grads), [e.float() for e in expected], atol=1e-3, rtol=1e-3)
