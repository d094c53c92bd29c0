"""The Triton kernels on saturated scores, expanded tensors and oversized windows."""

import sys

import pytest
import torch
from helpers import OPS, leaves, sample

import attn_dispatch as ad
from attn_dispatch._contract.device import KNOWN_DEVICES
from attn_dispatch.testing import Maker, pretend_device
from attn_dispatch.testing.cases.sliding_chunk_2d import BIASES, image

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("forward", ["triton", "reference"])
@pytest.mark.parametrize("op", [op for op in OPS if op != "split_k"])
def test_the_backwards_weights_stay_bounded_at_huge_scores(op, forward):
    call = sample(op, device=DEVICE) | {"scale": 0.1}
    for name in "qkv" if call["q"].shape[-1] <= 32 else "":  # Small heads have no cap.
        call[name] = call[name].repeat(1, 1, 1, 2)
    for name in {"q", "k", "k_ij", "k_jk"}.intersection(call):
        call[name] *= 10_000
    out, lse = ad.call(op, **call, return_lse=True, backend=forward)
    grads = ad.backward(op, torch.ones_like(out), **call, out=out, lse=lse, backend="triton")
    # With a gradient of ones, a channel of the values' gradient adds up the weights of all rows.
    assert 0 <= grads[2][..., 0].sum() <= lse.numel()


@pytest.mark.parametrize("op", OPS)
def test_a_large_scale_on_small_inputs_runs_when_asked_for(op):
    call = sample(op, device=DEVICE) | {"scale": 2.0**30}
    call["q"] *= 2.0**-32
    expected = ad.call(op, **call, backend="reference")
    torch.testing.assert_close(ad.call(op, **call, backend="triton"), expected, atol=1e-4, rtol=0)
    assert ad.explain(op, **call, device="a100").backend == "reference"


@pytest.mark.skipif(DEVICE == "cuda", reason="pretends that CPU tensors are on a GPU")
def test_the_warning_for_a_large_scale_names_triton():
    call = sample("split_k") | {"scale": 2.0**30}
    with (
        pretend_device(KNOWN_DEVICES["a100"]),
        pytest.warns(ad.BackendWarning, match="triton comes after it"),
    ):
        ad.call("split_k", **call)


@pytest.fixture
def workspaces(monkeypatch):
    """The tensors that launches allocate for themselves."""
    made, new_empty = [], torch.Tensor.new_empty

    def noting(tensor, *shape, **options):
        result = new_empty(tensor, *shape, **options)
        if sys._getframe(1).f_globals["__name__"].startswith("attn_dispatch_triton"):
            made.append(result)
        return result

    monkeypatch.setattr(torch.Tensor, "new_empty", noting)
    return made


def test_an_expanded_block_mask_is_listed_once(workspaces):
    call = Maker(torch.float16, DEVICE).qkv(3, 2, 64, 16)
    mask = torch.ones((), dtype=torch.bool, device=DEVICE).expand(3, 2, 1, 1)
    out = ad.block_sparse(**call, block_mask=mask, backend="triton")
    assert [lists.shape[:2] for lists in workspaces] == [(1, 1)]
    assert torch.equal(out, ad.block_sparse(**call, block_mask=mask.contiguous(), backend="triton"))


def test_the_tables_and_workspaces_of_the_biases_follow_the_grid(workspaces):
    call = image(Maker(torch.float16, DEVICE), (2, 3), 8, num_global=1, biases=BIASES)
    call["rel_bias"].requires_grad_()
    torch.autograd.grad(ad.call("sliding_chunk_2d", **call, backend="triton").sum(), leaves(call))
    # The table for a window of 3 has 3,220 cells, and that for 8 has 9,220.
    assert max(workspace.numel() for workspace in workspaces) < 4000
