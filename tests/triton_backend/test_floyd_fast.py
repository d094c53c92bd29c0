"""How the `fast` kernels hold their scores."""

import pytest
import torch
from helpers import backend

import attn_dispatch as ad
from attn_dispatch.testing import Maker, cells, run_cell
from attn_dispatch.testing.cases.floyd import operands
from attn_dispatch_triton.floyd import KERNELS

plan = pytest.importorskip("attn_dispatch_triton.floyd.plan")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FAST = [kernel for kernel in KERNELS if kernel.name == "fast"]


@pytest.fixture
def without_low_bits(monkeypatch):
    """Runs a case in bf16's format. The interpreter gets bf16 wrong, so the inputs are fp16."""
    held = plan.ScoreFormat(torch.float16, False, torch.float16)
    monkeypatch.setattr(plan.ScoreFormat, "of", lambda *_: held)

    def outcomes(case):
        with backend("fast", *FAST):
            matrix = cells(backend="fast", op="floyd")
            return [run_cell(c) for c in matrix if (c.case, c.dtype) == (case, "float16")]

    return outcomes


@pytest.mark.parametrize("case", ["plain", "bias", "large_logits", "many_pivots"])
def test_16_bit_scores_conform(without_low_bits, case):
    results = without_low_bits(case)
    assert len(results) == 2
    assert all(outcome.status in ("passed", "interpreted") for outcome in results), results


def test_the_suite_shows_why_fp16_needs_the_low_bits(without_low_bits):
    (outcome,) = without_low_bits("cancelling_terms")
    assert "out errs" in outcome.reason


@pytest.mark.parametrize("std", [0.1, 1.0, 4.0, 16.0])
def test_fp16_errs_no_more_than_with_fp32_scores(std):
    """The two terms cancel, so all that is left of a score is its rounding."""
    call = operands(Maker(torch.float16, DEVICE), 1, 1, 1, 1, 16, std=std)
    call["k_ij"] = -call["k_jk"].transpose(2, 3)
    mean = (call["v_ij"].double() + call["v_jk"].transpose(2, 3).double()).mean(3, keepdim=True)
    fast = ad.call("floyd", **call, backend="triton")
    exact, _ = ad.call("floyd", **call, return_lse=True, backend="triton")
    assert (fast - mean).norm() <= 1.5 * (exact - mean).norm()
