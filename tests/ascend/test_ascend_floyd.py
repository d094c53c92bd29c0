import math

import pytest
import torch
from npu_checks import assert_conforms

import attn_dispatch as ad
from attn_dispatch.testing import Maker, dense
from attn_dispatch.testing.cases.floyd import NAMES, operands, with_lengths

FORWARD, BACKWARD = "npu_fused_floyd_attention", "npu_fused_floyd_attention_backward"


@pytest.fixture
def make():
    return Maker(torch.bfloat16, "cpu")


def trainable(call):
    return call | {name: call[name].requires_grad_() for name in NAMES}


def with_empty_rows(make):
    mask = make.chance(2, 1, 5, 1, 19)
    mask[0, 0, 3] = mask[1] = False
    return operands(make, 2, 1, 5, 7, 19, 32) | {"mask": mask}


def test_the_vendors_example_gives_output_max_sum_and_five_gradients(npu, make):
    call = trainable(operands(make, 1, 1, 16, 256, 256))
    mask, grad_out = make.chance(1, 1, 16, 1, 256), make.randn(1, 1, 16, 256, 64)
    out, row_max, row_sum = ad.call("floyd", **call, mask=mask, return_stats=True)
    grads = torch.autograd.grad(out, list(call.values()), grad_out)

    exact = trainable({name: tensor.detach().double() for name, tensor in call.items()})
    scores = torch.einsum("bhikd,bhijd->bhikj", exact["q"], exact["k_ij"])
    scores = (scores + torch.einsum("bhikd,bhjkd->bhikj", exact["q"], exact["k_jk"])) / 8
    scores = scores.detach().masked_fill(~mask, -math.inf)
    exact_sum = (scores - scores.amax(-1, keepdim=True)).exp().sum(-1)
    exact_out = dense("floyd", **exact, mask=mask)[0]
    exact_grads = torch.autograd.grad(exact_out, list(exact.values()), grad_out.double())

    assert [op for op, _ in npu] == [FORWARD, BACKWARD]
    torch.testing.assert_close(row_max, scores.amax(-1).float())
    torch.testing.assert_close(row_sum, exact_sum.float(), rtol=1e-5, atol=0)
    for result, wanted in zip((out, *grads), (exact_out, *exact_grads), strict=True):
        assert (result - wanted).norm() < torch.finfo(torch.bfloat16).eps * wanted.norm()


def test_lengths_combine_with_a_mask_that_empties_rows(npu):
    assert_conforms("floyd", lambda m: with_lengths(with_empty_rows(m), m.ints([4, 6])))


def test_aligned_operands_are_not_copied_and_get_no_mask(npu, make):
    call = operands(make, 1, 1, 16, 128, 128, 32)
    ad.call("floyd", **call)
    [(_, given)] = npu
    vendor_names = ("query_ik", "key_ij", "value_ij", "key_jk", "value_jk")
    assert [given[n].data_ptr() for n in vendor_names] == [call[n].data_ptr() for n in NAMES]
    assert "atten_mask" not in given


def test_a_broadcast_mask_reaches_the_vendor_in_full_and_inverted(npu, make):
    mask = make.chance(1, 1, 1, 1, 640)
    assert_conforms("floyd", lambda m: operands(m, 1, 1, 16, 128, 640) | {"mask": mask})
    assert {op for op, _ in npu} == {FORWARD, BACKWARD}
    for _, given in npu:
        assert torch.equal(given["atten_mask"], ~mask.expand(1, 1, 16, 1, 640))


def test_a_mask_expanded_over_heads_and_columns_is_taken(npu):
    def build(make):
        mask = make.chance(2, 1, 3, 1, 9).expand(2, 2, 3, 4, 9)
        return operands(make, 2, 2, 3, 4, 9, 32) | {"mask": mask}

    assert_conforms("floyd", build)


@pytest.mark.parametrize("scale", [None, 0.0, -0.3])
def test_fully_masked_rows_at_any_scale(npu, scale):
    assert_conforms("floyd", lambda make: with_empty_rows(make) | {"scale": scale})


def test_fully_masked_rows_with_large_logits_give_no_nan(npu):
    def build(make):
        call = with_empty_rows(make)
        return call | {"q": call["q"] * 200}

    assert_conforms("floyd", build, dtype="float16")


@pytest.mark.parametrize("scale", [None, 0.0, -0.3])
def test_statistics_with_fully_masked_rows(npu, make, scale):
    def build(make):
        return with_empty_rows(make) | {"scale": scale, "return_stats": True}

    assert_conforms("floyd", build, "forward")
    _, row_max, row_sum = ad.call("floyd", **build(make), backend="ascend")
    assert (row_max[1] == -math.inf).all() and (row_sum[1] == 0).all()


@pytest.mark.parametrize(("head_size", "padded"), [(1, 32), (33, 64), (96, 128)])
def test_padded_channels_keep_the_scale_of_the_real_ones(npu, head_size, padded):
    assert_conforms("floyd", lambda make: operands(make, 1, 1, 17, 3, 5, head_size))
    for _, given in npu:
        assert given["query_ik"].shape == (1, 1, 32, 128, padded)
        assert given.get("scale_value", 1.0) == pytest.approx(head_size**-0.5)


def test_the_backward_takes_another_backends_output_and_lse(npu, make):
    call, grad_out = with_empty_rows(make), make.randn(2, 1, 5, 7, 32)
    out, lse = ad.call("floyd", **call, return_lse=True, backend="reference")
    ours, theirs = (
        ad.backward("floyd", grad_out, **call, out=out, lse=lse, backend=backend)
        for backend in ("ascend", "reference")
    )
    assert [op for op, _ in npu] == [BACKWARD]
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02)


@pytest.mark.filterwarnings("ignore::attn_dispatch.BackendWarning")
def test_a_gradient_through_the_lse_goes_to_reference(npu, make):
    call = trainable(operands(make, 1, 1, 3, 4, 5))
    grads = []
    for backend in (None, "reference"):
        _, lse = ad.call("floyd", **call, return_lse=True, backend=backend)
        grads.append(torch.autograd.grad(lse.sum(), call["q"])[0])
    assert [op for op, _ in npu] == [FORWARD]
    assert grads[0].abs().max() > 0.1
    torch.testing.assert_close(*grads)
