"""Every table of tile shapes, on sizes that take several tiles along each axis."""

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.testing import Case, Cell, Maker, run_cell
from attn_dispatch.testing.cases.floyd import operands, padded_pairs, with_lengths

LARGE, TALL, SMALL = (250, 249, 251), (100, 121, 77), (67, 133, 131)


def padding(make, i, k, j):
    return {"mask": make.chance(1, 1, i, 1, j, p=0.8), "dropout_p": 0.15}


def everything(make, i, k, j):
    terms = {"mask": make.chance(i, k, j, p=0.8), "bias": make.randn(k, j).double()}
    return terms | {"softcap": 8.0, "dropout_p": 0.6}


def learned_row(make, i, k, j):
    return {"bias": make.randn(i, 1, j), "softcap": 8.0, "lengths": make.ints([j - 9])}


def expanded_row(make, i, k, j):
    """It is read as a row, but its gradient has a term for each score."""
    return {"bias": make.randn(i, 1, j).expand(i, k, j)}


CALLS = [
    (SMALL, 64, "bfloat16", 1, expanded_row),
    (TALL, 64, "float16", 4, learned_row),
    (TALL, 128, "bfloat16", 1, padding),
    (LARGE, 128, "float16", 4, None),
    ((40, 53, 47), 128, "float16", 1, learned_row),
    ((40, 53, 47), 64, "bfloat16", 4, padding),
    ((32, 19, 27), 16, "bfloat16", 1, everything),
    ((32, 19, 27), 64, "float32", 1, learned_row),
    ((16, 9, 13), 128, "bfloat16", 1, learned_row),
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
        call = operands(make, 1, 1, *sizes, head_size, std) | extra
        return with_lengths(call, call["lengths"]) if "lengths" in call else call

    case = Case("tiles", build, lse_gradient=options == "lse", padded_queries=padded_pairs)
    outcome = run_cell(Cell("floyd", case.name, "triton", "cuda:0", dtype, direction), case)
    assert outcome.status == "passed", outcome.reason


@pytest.mark.parametrize("rise", [0.05, 0.5], ids=["within_headroom", "past_it"])
def test_scores_that_rise_along_j_conform(rise):
    def build(make):
        return operands(make, 1, 1, 2, 3, 150) | {"bias": rise * make.ints([*range(150)]).float()}

    case, device = Case("rising", build), "cuda:0" if torch.cuda.is_available() else "cpu"
    outcome = run_cell(Cell("floyd", case.name, "triton", device, "float16", "forward"), case)
    assert outcome.status in ("passed", "interpreted"), outcome.reason


@pytest.mark.parametrize("std", [1.0, 4.0])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_opposite_values_cancel_exactly(dtype, std):
    make = Maker(dtype, "cuda" if torch.cuda.is_available() else "cpu")
    call = operands(make, 1, 1, 2, 2, 150, std=std)
    call["v_ij"].fill_(1)
    call["v_jk"].fill_(-1)
    assert not ad.call("floyd", **call, dropout_p=0.15, backend="triton").any()


def test_tiles_turned_by_pivot_conform(monkeypatch):
    """Only Hopper takes them, so the interpreter would never see them."""
    plan = pytest.importorskip("attn_dispatch_triton.floyd.plan")
    tilings = plan.tilings

    def turned(problem, rounded):
        table = tilings(problem, rounded)
        return table._replace(ij_gradients=table.ij_gradients._replace(rows=32, by_pivot=True))

    monkeypatch.setattr(plan, "tilings", turned)
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    for pivots, options in ((23, padding), (37, learned_row)):

        def build(make, sizes=(2, 18, pivots), options=options):
            return operands(make, 1, 1, *sizes, head_size=24) | options(make, *sizes)

        cell = Cell("floyd", "turned", "triton", device, "float16", "backward")
        outcome = run_cell(cell, Case("turned", build))
        assert outcome.status in ("passed", "interpreted"), outcome.reason
