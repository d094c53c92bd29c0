import pytest
import torch
from torch.testing import assert_close

import attn_dispatch as ad
from attn_dispatch.compat.torch_npu import (
    npu_fused_floyd_attention,
    npu_fused_floyd_attention_backward,
)

B, H, N, M, K, D = 2, 2, 3, 5, 7, 16


def inputs(device="cpu"):
    pairs = (N, M), (N, K), (N, K), (K, M), (K, M)
    return [torch.randn(B, H, *pair, D, device=device) / 2 for pair in pairs]


def random_mask(device="cpu"):
    mask = torch.rand(B, 1, N, 1, K, device=device) < 0.4
    mask[..., 3] = False
    return mask


def formula(q, k_ij, v_ij, k_jk, v_jk, atten_mask=None, scale_value=1.0):
    keys = k_ij[:, :, :, None] + k_jk.transpose(2, 3)[:, :, None]
    values = v_ij[:, :, :, None] + v_jk.transpose(2, 3)[:, :, None]
    scores = scale_value * (q[..., None, :] * keys).sum(-1)
    if atten_mask is not None:
        scores = scores.masked_fill(atten_mask.bool(), -torch.inf)
    peak = scores.amax(-1, keepdim=True)
    total = (scores - peak).exp().sum(-1, keepdim=True)
    out = (scores.softmax(-1)[..., None] * values).sum(-2)
    return peak.expand(B, H, N, M, 8), total.expand(B, H, N, M, 8), out


def forward_and_backward(upstream, tensors, **options):
    peak, total, out = npu_fused_floyd_attention(*tensors, **options)
    grads = npu_fused_floyd_attention_backward(upstream, *tensors, out, peak, total, **options)
    return (peak, total, out), grads


@pytest.mark.parametrize("mask_dtype", [None, torch.bool, torch.uint8])
def test_equals_the_formula(device, mask_dtype):
    tensors = [tensor.requires_grad_() for tensor in inputs(device)]
    options = {}
    if mask_dtype:
        options = {"atten_mask": random_mask(device).to(mask_dtype), "scale_value": 0.3}
    expected = formula(*tensors, **options)
    upstream = torch.randn_like(tensors[0])
    expected_grads = torch.autograd.grad(expected[2], tensors, upstream)

    (peak, total, out), grads = forward_and_backward(upstream, tensors, **options)
    assert_close((peak, total, out), expected)
    assert_close(grads, expected_grads)
    assert_close(torch.autograd.grad(out, tensors, upstream), expected_grads)
    assert all(t.is_contiguous() and not t.requires_grad for t in (peak, total))


def test_statistics_of_half_precision_inputs_are_fp32():
    tensors = [tensor.bfloat16() for tensor in inputs()]
    peak, total, out = npu_fused_floyd_attention(*tensors)
    assert out.dtype == torch.bfloat16
    assert_close((peak, total), formula(*[tensor.float() for tensor in tensors])[:2])


def test_fully_masked_rows_give_zeros():
    tensors, mask = inputs(), torch.ones(B, 1, N, 1, K, dtype=torch.bool)
    (peak, *zeros), grads = forward_and_backward(tensors[0], tensors, atten_mask=mask)
    assert (peak == -torch.inf).all()
    assert all(tensor.count_nonzero() == 0 for tensor in (*zeros, *grads))


def test_compiles(compiled):
    tensors, mask = inputs(), random_mask()
    assert_close(
        compiled(forward_and_backward)(tensors[0], tensors, atten_mask=mask),
        forward_and_backward(tensors[0], tensors, atten_mask=mask),
    )


@pytest.mark.parametrize("mask", [torch.zeros(B, 1, N, 1, K), torch.zeros(1, M, K).bool()])
def test_refuses_an_additive_or_three_axis_mask(mask):
    with pytest.raises(ad.InvalidInputError, match="`atten_mask` is"):
        npu_fused_floyd_attention(*inputs(), atten_mask=mask)


def test_backward_refuses_results_in_the_forwards_order():
    tensors = inputs()
    results = npu_fused_floyd_attention(*tensors)
    with pytest.raises(ad.InvalidInputError, match="returns its output last"):
        npu_fused_floyd_attention_backward(tensors[0], *tensors, *results)
