"""Calls too large for one workspace, which the conformance cases never are."""

import itertools
import math

import pytest
import torch

from attn_dispatch._contract.device import KNOWN_DEVICES
from attn_dispatch.ops.floyd import normalize
from attn_dispatch.plugin import Problem
from attn_dispatch.testing import Case, Cell, Maker, cells, run_cell
from attn_dispatch.testing.cases.floyd import operands, padded_pairs, with_lengths

pieces = pytest.importorskip("attn_dispatch_triton.floyd.pieces")
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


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


def test_no_piece_outgrows_the_grid():
    parts = pieces.pieces(meta_problem(70_000, 1, 2, 2, 2), "i", 2, 9)
    assert [len(part.b) for part in parts] == [35_000, 35_000]


def test_more_heads_than_the_grid_takes_leave_the_lse_contiguous():
    parts = pieces.pieces(meta_problem(2, 70_000, 2, 2, 2), "i", 2, 9)
    lse = torch.empty(2, 70_000, 2, 2, device="meta")
    assert [len(part.h) for part in parts] == [35_000] * 4
    assert all(part.cut(lse, "bhi").is_contiguous() for part in parts)


def test_64_bit_offsets_conform(monkeypatch):
    """Only a slab or a head of 2**31 elements gets them."""
    for module in ("plan", "bias"):
        monkeypatch.setattr(f"attn_dispatch_triton.floyd.{module}.offset_type", lambda _: 1 << 32)

    def build(make: Maker):
        return operands(make, 1, 1, 2, 3, 67, head_size=24) | {"bias": make.randn(3, 67)}

    cell = Cell("floyd", "wide", "triton", DEVICE, "float16", "backward")
    outcome = run_cell(cell, Case("wide", build))
    assert outcome.status in ("passed", "interpreted"), outcome.reason


@pytest.mark.parametrize(
    ("sizes", "scores", "dtype", "direction", "counts", "bias_axes", "lengths"),
    [
        ((3, 2, 2, 2, 5), 256, "float16", "backward", (2, 1, 1, 1), "hikj", None),
        ((3, 1, 2, 2, 5), 128, "float16", "backward", (2, 1, 1, 1), "bij", [5, 1, 3]),
        ((2, 3, 2, 2, 5), 128, "float16", "backward", (2, 2, 1, 1), "j", [1, 4]),
        ((1, 1, 65, 1, 9), 0, "float16", "forward", (1, 1, 2, 1), "hikj", None),
        ((2, 1, 66, 1, 9), 0, "float16", "forward", (2, 1, 2, 1), "ij", [7, 65]),
        ((1, 2, 2, 3, 131), 0, "float16", "backward", (1, 2, 1, 3), "hikj", None),
        ((3, 1, 2, 3, 131), 0, "float16", "backward", (3, 1, 1, 3), "ik", [70, 0, 2]),
        ((1, 1, 2, 3, 70), 0, "float32", "backward", (1, 1, 1, 2), "kj", [64]),
    ],
    ids=str,
)
def test_a_call_in_pieces_conforms(
    monkeypatch, sizes, scores, dtype, direction, counts, bias_axes, lengths
):
    b, _, i, _, j = sizes
    monkeypatch.setattr(f"attn_dispatch_triton.floyd.{direction}.BUDGET_IN_INPUTS", 0)
    seen = set()

    def noting_pieces(problem, axis, bytes_per_score, budget_in_inputs):
        monkeypatch.setattr(pieces, "SMALLEST_BUDGET", scores * bytes_per_score)
        seen.update(parts := pieces.pieces(problem, axis, bytes_per_score, budget_in_inputs))
        return parts

    monkeypatch.setattr(f"attn_dispatch_triton.floyd.{direction}.pieces", noting_pieces)

    def build(make: Maker):
        shape = [n if axis in bias_axes else 1 for axis, n in zip("bhikj", sizes, strict=True)]
        terms = {"mask": make.chance(b, 1, i, 1, j, p=0.8), "bias": make.randn(*shape)}
        call = operands(make, *sizes, head_size=24) | terms | {"dropout_p": 0.6, "softcap": 4.0}
        return call if lengths is None else with_lengths(call, make.ints(lengths))

    (cell,) = (
        cell
        for cell in cells(backend="triton", op="floyd", device=DEVICE.partition(":")[0])
        if (cell.case, cell.dtype, cell.direction) == ("plain", dtype, direction)
    )
    # Only the LSE depends on a bias that is the same for all pivots.
    case = Case("pieces", build, lse_gradient="j" not in bias_axes, padded_queries=padded_pairs)
    outcome = run_cell(cell, case)
    assert outcome.status in ("passed", "interpreted"), outcome.reason
    assert tuple(len(set(along)) for along in zip(*seen, strict=True)) == counts
