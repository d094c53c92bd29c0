"""Every table of tile shapes, on sizes that take several tiles along each axis."""

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.testing import Case, Cell, Maker, run_cell
from attn_dispatch.testing.cases.floyd import operands

LARGE, SMALL = (250, 249, 187), (67, 133, 131)


def padding(make, i, k, j):
    return {"mask": make.chance(1, 1, i, 1, j, p=0.8), "dropout_p": 0.15}


def everything(make, i, k, j):
    terms = {"mask": make.chance(i, k, j, p=0.8), "bias": make.randn(k, j).double()}
    return terms | {"softcap": 8.0, "dropout_p": 0.6}


CALLS = [
    (LARGE, 64, "bfloat16", 1, None),
    (LARGE, 64, "bfloat16", 16, None),
    (LARGE, 64, "bfloat16", 1, padding),
    (LARGE, 64, "bfloat16", 4, "lse"),
    (LARGE, 24, "float16", 1, None),
    (SMALL, 64, "float16", 16, None),
    (SMALL, 64, "bfloat16", 1, everything),
    (SMALL, 128, "bfloat16", 1, None),
    (SMALL, 8, "float32", 1, None),
    (SMALL, 32, "float32", 1, None),
    (SMALL, 64, "float32", 4, None),
    (SMALL, 64, "float32", 1, everything),
    (SMALL, 128, "float32", 1, None),
]


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(("sizes", "head_size", "dtype", "std", "options"), CALLS)
def test_several_tiles_conform(sizes, head_size, dtype, std, options, direction):
    def build(make):
        extra = options(make, *sizes) if callable(options) else {}
        return operands(make, 1, 1, *sizes, head_size, std) | extra

    case = Case("tiles", build, frozen=["bias"], lse_gradient=options == "lse")
    outcome = run_cell(Cell("floyd", case.name, "triton", "cuda:0", dtype, direction), case)
    assert outcome.status == "passed", outcome.reason


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_opposite_values_cancel_exactly(dtype):
    make = Maker(dtype, "cuda" if torch.cuda.is_available() else "cpu")
    call = operands(make, 1, 1, 2, 2, 150)
    call["v_ij"].fill_(1)
    call["v_jk"].fill_(-1)
    assert not ad.call("floyd", **call, dropout_p=0.15, backend="triton").any()
