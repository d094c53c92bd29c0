"""Calls too large for one workspace, which the conformance cases never are."""

import itertools
import math

import pytest
import torch

from attn_dispatch._contract.device import KNOWN_DEVICES
from attn_dispatch.ops.floyd import normalize
from attn_dispatch.plugin import Problem
from attn_dispatch.testing import Case, Maker, cells, run_cell
from attn_dispatch.testing.cases.floyd import operands

pieces = pytest.importorskip("attn_dispatch_triton.floyd.pieces")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def meta_problem(b, h, i, k, j):
    pair, left, right = (
        torch.empty(b, h, *sizes, 64, dtype=torch.bfloat16, device="meta")
        for sizes in ((i, k), (i, j), (j, k))
    )
    args = normalize(pair, left, left, right, right)
    return Problem(
        op="floyd", device=KNOWN_DEVICES["h100"], dtype=pair.dtype, head_size=64, args=args
    )


@pytest.mark.parametrize("axis", "ij")
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 6, 200, 200, 200),
        (1, 6, 512, 512, 512),
        (1, 6, 1024, 1024, 1024),
        (1, 1, 3001, 2999, 3003),
        (37, 2, 300, 310, 320),
        (3, 1, 70, 9000, 5000),
    ],
    ids=str,
)
def test_pieces_tile_the_scores_within_the_budget(sizes, axis):
    problem = meta_problem(*sizes)
    parts = pieces.pieces(problem, axis, 4, 4)
    b, h, i, k, j = sizes
    spans = [sorted(set(along), key=min) for along in zip(*parts, strict=True)]
    for along, size in zip(spans, (b, h, i, j), strict=True):
        assert list(itertools.chain(*along)) == list(range(size))
    assert parts == list(itertools.product(*spans))
    budget = max(256 << 20, 4 * max(tensor.nbytes for tensor in problem.args[:5]))
    assert all(4 * k * math.prod(map(len, part)) <= budget for part in parts)


@pytest.mark.parametrize(
    ("sizes", "scores", "dtype", "direction", "counts"),
    [
        ((3, 2, 2, 2, 5), 1024, "float16", "backward", (2, 1, 1, 1)),
        ((2, 3, 2, 2, 5), 512, "float16", "backward", (2, 2, 1, 1)),
        ((1, 1, 65, 1, 9), 0, "float16", "forward", (1, 1, 2, 1)),
        ((1, 2, 2, 3, 131), 0, "float16", "backward", (1, 2, 1, 3)),
        ((1, 1, 2, 3, 70), 0, "float32", "backward", (1, 1, 1, 2)),
    ],
    ids=str,
)
def test_a_call_in_pieces_conforms(monkeypatch, sizes, scores, dtype, direction, counts):
    b, h, i, k, j = sizes
    monkeypatch.setattr(f"attn_dispatch_triton.floyd.{direction}.BUDGET_IN_INPUTS", 0)
    seen = set()

    def noting_pieces(problem, axis, bytes_per_score, budget_in_inputs):
        monkeypatch.setattr(pieces, "SMALLEST_BUDGET", scores * bytes_per_score)
        seen.update(parts := pieces.pieces(problem, axis, bytes_per_score, budget_in_inputs))
        return parts

    monkeypatch.setattr(f"attn_dispatch_triton.floyd.{direction}.pieces", noting_pieces)

    def build(make: Maker):
        terms = {"mask": make.chance(b, 1, i, 1, j, p=0.8), "bias": make.randn(h, i, k, j)}
        return operands(make, *sizes, head_size=24) | terms | {"dropout_p": 0.6}

    (cell,) = (
        cell
        for cell in cells(backend="triton", op="floyd", device=DEVICE)
        if (cell.case, cell.dtype, cell.direction) == ("plain", dtype, direction)
    )
    outcome = run_cell(cell, Case("pieces", build, frozen=["bias"]))
    assert outcome.status in ("passed", "interpreted"), outcome.reason
    assert tuple(len(set(along)) for along in zip(*seen, strict=True)) == counts
