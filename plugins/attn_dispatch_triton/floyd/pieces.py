"""Cuts a call into pieces whose workspace stays within a budget."""

import itertools
from typing import NamedTuple

from torch import Tensor

from attn_dispatch.plugin import FloydArgs, Problem, unexpanded
from attn_dispatch_triton.floyd import workspace

# A workspace may always take this many bytes. Smaller pieces have more launches and idle tails.
SMALLEST_BUDGET = 256 << 20
# Batch entries and heads lie along the grid's second and third axes.
LONGEST_GRID_AXIS = 65535

RUN: int = workspace.RUN.value
SECTOR: int = workspace.SECTOR.value

# The axes of each tensor in FloydArgs; the output and the gradients follow their tensors.
AXES = {
    "q": "bhik",
    "k_ij": "bhij",
    "v_ij": "bhij",
    "k_jk": "bhjk",
    "v_jk": "bhjk",
    "mask": "bhikj",
    "bias": "bhikj",
}


class Piece(NamedTuple):
    """A box of scores. It spans all of k."""

    b: range
    h: range
    i: range
    j: range

    def cut(self, tensor: Tensor, axes: str) -> Tensor:
        """The part of `tensor`, with the named leading axes, that lies in this piece."""
        for dim, axis in enumerate(axes):
            span = getattr(self, axis, None)
            # An axis that broadcasts, or that the piece covers, stays as it is.
            if span is not None and tensor.shape[dim] > len(span):
                tensor = tensor.narrow(dim, span.start, len(span))
        return tensor

    def cut_args(self, args: FloydArgs) -> FloydArgs:
        tensors = zip(AXES.values(), args[:7], strict=True)
        parts = [None if tensor is None else self.cut(tensor, axes) for axes, tensor in tensors]
        return FloydArgs._make((*parts, *args[len(parts) :]))


def offset_type(extent: int) -> int:
    """A number of the type that offsets up to `extent` need. Triton types it by its value."""
    return 0 if extent < 1 << 31 else 1 << 32


def row_length(pivots: int) -> int:
    """What the scores of one pair take up in the workspace."""
    return next(size for size in (SECTOR, 2 * SECTOR, -(-pivots // RUN) * RUN) if size >= pivots)


def _spans(size: int, most: int, multiple: int = 1) -> list[range]:
    """Near-equal spans of whole multiples, each no longer than `most` or than one multiple."""
    units = -(-size // multiple)
    count = -(-units // max(most // multiple, 1))
    step = -(-units // count) * multiple
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def pieces(problem: Problem, axis: str, bytes_per_score: int, budget_in_inputs: int) -> list[Piece]:
    """Whole batch entries if they fit the budget, else whole heads, else parts of `axis`.

    The budget is a multiple of the largest input, so that it grows as N squared.
    """
    key = ("floyd pieces", axis, bytes_per_score, budget_in_inputs)
    if key not in problem.memo:
        args = problem.args
        batch, heads, ni, nk, nj = args.score_shape
        # The output is as large as `q`, expanded or not.
        largest = max(tensor.nbytes for tensor in (args.q, *map(unexpanded, args[1:5])))
        scores = max(budget_in_inputs * largest, SMALLEST_BUDGET) // bytes_per_score
        padded_nj = row_length(nj)
        whole_heads = scores // (ni * nk * padded_nj)
        # A piece of the LSE must be contiguous, so only a single batch entry is cut by head.
        whole_entries = whole_heads // heads if heads <= LONGEST_GRID_AXIS else 0
        spans = (
            _spans(batch, min(whole_entries, LONGEST_GRID_AXIS)),
            _spans(heads, min(whole_heads, LONGEST_GRID_AXIS)),
            _spans(ni, scores // (nk * padded_nj), RUN) if axis == "i" else [range(ni)],
            _spans(nj, scores // (ni * nk), RUN) if axis == "j" else [range(nj)],
        )
        problem.memo[key] = list(itertools.starmap(Piece, itertools.product(*spans)))
    found: list[Piece] = problem.memo[key]
    return found
