"""fp32 is true fp32, unless the user allows TF32."""

import pytest
import torch
from gpu_calls import gpu_call
from helpers import OPS, sample

import attn_dispatch as ad
from attn_dispatch.testing import dense

pytestmark = pytest.mark.gpu


def test_sliding_chunk_meets_vision_longformers_own_tolerances():
    call = sample("sliding_chunk_2d", "unit_scale", grad=True, device="cuda")
    inputs = [call[name] for name in "qkv"]
    out = ad.sliding_chunk_2d(**call, backend="triton")
    exact, _ = dense("sliding_chunk_2d", **(call | {name: call[name].double() for name in "qkv"}))
    torch.testing.assert_close(out, exact.float(), atol=1e-4, rtol=1e-5)
    grad_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).cuda()
    grads = (torch.autograd.grad(t, inputs, grad_out.to(t.dtype)) for t in (out, exact))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("op", OPS)
def test_allowing_tf32_takes_effect_at_once_and_can_be_undone(op):
    call = gpu_call(op, "triton", "plain", torch.float32)
    with torch.no_grad():
        before = ad.call(op, **call)
        torch.set_float32_matmul_precision("high")
        try:
            rounded = ad.call(op, **call)
        finally:
            torch.set_float32_matmul_precision("highest")
        assert torch.equal(ad.call(op, **call), before)
    assert 1e-5 < float((rounded - before).abs().max()) < 3e-2
