"""The `fast` kernels take only bf16, which the interpreter gets wrong; here they run in fp16."""

import dataclasses

import pytest
import torch
from helpers import backend

from attn_dispatch.testing import cells, run_cell
from attn_dispatch_triton.floyd import KERNELS

pytest.importorskip("triton")


def outcomes(case):
    fast = [dataclasses.replace(k, dtypes=[torch.float16]) for k in KERNELS if k.name == "fast"]
    with backend("fast", *fast):
        matrix = cells(backend="fast", op="floyd")
        return [run_cell(c) for c in matrix if (c.case, c.dtype) == (case, "float16")]


@pytest.mark.parametrize(
    "case",
    ["plain", "mask_full", "bias_frozen", "softcap", "dropout", "large_logits", "many_pivots"],
)
def test_conforms(case):
    results = outcomes(case)
    assert len(results) == 2
    assert all(outcome.status in ("passed", "interpreted") for outcome in results), results


def test_the_suite_shows_why_fp16_is_left_to_the_exact_kernels():
    (outcome,) = outcomes("cancelling_terms")
    assert "out errs" in outcome.reason
