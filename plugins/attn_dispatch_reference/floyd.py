"""floyd, in blocks of (i, k) pairs that each see all pivots."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from attn_dispatch.plugin import FloydArgs, Problem, Result, Upstream, dropout
from attn_dispatch_reference.precision import split_scale, working_dtype
from attn_dispatch_reference.softmax import (
    RowGradients,
    broadcast_part,
    exponentiate_,
    max_scores,
    peak_and_total_,
)

_Slices = tuple[slice, ...]
# A block's keys may have this many times the elements that its scores may.
_KEYS_PER_SCORE = 4


def _skips_padding(args: FloydArgs) -> bool:
    """Whether blocks end at their longest graph. Only a CPU can read the lengths for free."""
    return args.lengths is not None and args.lengths.is_cpu


def _blocks(args: FloydArgs) -> Iterator[_Slices]:
    """Slices of B, H, I, K and J. Blocks are near square, since each axis batches one matmul."""
    batch, heads, rows, columns, pivots = args.score_shape
    budget, head_size = max_scores(args.q.device), args.q.shape[4]
    pairs = max(1, budget // max(pivots, head_size))
    # Each row and each column brings a matrix of keys, which a thin block has too many of.
    lines = max(1, _KEYS_PER_SCORE * budget // (pivots * head_size))
    height = min(rows, lines, max(math.isqrt(pairs), pairs // columns))
    width = min(columns, lines, pairs // height)
    matrices = min(pairs // (height * width), lines // max(height, width))
    head_step = min(heads, matrices)
    batch_step = matrices // heads if head_step == heads else 1
    sizes = zip((batch, heads, rows, columns), (batch_step, head_step, height, width), strict=True)
    lengths = args.lengths.tolist() if args.lengths is not None and _skips_padding(args) else None
    for b, h, *pairs_of in itertools.product(*(_even_slices(size, most) for size, most in sizes)):
        nodes = max(rows, columns, pivots) if lengths is None else max(lengths[b])
        spans = [slice(s.start, min(s.stop, nodes)) for s in (*pairs_of, slice(0, pivots))]
        if all(span.start < span.stop for span in spans):
            yield b, h, *spans


def _even_slices(size: int, most: int) -> list[slice]:
    count = -(-size // most)
    return [slice(size * n // count, size * (n + 1) // count) for n in range(count)]


def _both_terms(left: Tensor, along_i: Tensor, along_k: Tensor) -> Tensor:
    """`left[i,k] @ (along_i[i] + along_k[k])`, without forming the sum."""
    return (left @ along_i).add_((left.transpose(2, 3) @ along_k).transpose(2, 3))


class _Block:
    """The operands of one block. Those of `*_jk` are viewed as `[B,H,K,J,D]`."""

    def __init__(self, args: FloydArgs, block: _Slices, dtype: torch.dtype) -> None:
        self.args, self.block = args, block
        self.padding = self._padding()
        q_scale, self.later_scale = split_scale(args)
        self.q = self.cleared(args.q[block[:4]], "ik").to(dtype) * q_scale
        self.k_ij, self.v_ij = (self.cleared(self.ij(t), "ij").to(dtype) for t in args[1:3])
        self.k_jk, self.v_jk = (self.cleared(self.jk(t), "kj").to(dtype) for t in args[3:5])

    def _padding(self) -> dict[str, Tensor]:
        """By pair of axes, as `[B,1,first,second]`. Empty if the block is known to have none."""
        if self.args.lengths is None:
            return {}
        lengths = self.args.lengths[self.block[0]].view(-1, 1, 1)
        spans = self.block[2:]
        if lengths.is_cpu and int(lengths.min()) >= max(span.stop for span in spans):
            return {}
        past = {
            axis: torch.arange(span.start, span.stop, device=lengths.device) >= lengths
            for axis, span in zip("ikj", spans, strict=True)
        }
        return {a + b: past[a][..., None] | past[b][:, :, None] for a, b in ("ik", "ij", "kj")}

    def cleared(self, pairs: Tensor, axes: str) -> Tensor:
        """With 0 in the padding, which may hold NaN."""
        if not self.padding:
            return pairs
        return pairs.masked_fill(self.padding[axes][(..., *[None] * (pairs.ndim - 4))], 0)

    def ij(self, tensor: Tensor) -> Tensor:
        b, h, i, _, j = self.block
        return tensor[b, h, i, j]

    def jk(self, tensor: Tensor) -> Tensor:
        b, h, _, k, j = self.block
        return tensor.transpose(2, 3)[b, h, k, j]

    def scores(self) -> Tensor:
        args = self.args
        scores = _both_terms(self.q, self.k_ij.mT, self.k_jk.mT)
        if args.softcap is not None:
            self.tanh = scores.mul_(self.later_scale / args.softcap).tanh_()
            scores = self.tanh * args.softcap
        if args.bias is not None:
            scores += broadcast_part(args.bias, self.block).to(scores.dtype)
        if args.mask is not None:
            scores.masked_fill_(~broadcast_part(args.mask, self.block), -math.inf)
        if self.padding:
            hidden = self.padding["ik"][..., None] | self.padding["ij"][:, :, :, None]
            scores.masked_fill_(hidden, -math.inf)
        return scores

    def term_sizes(self, weights: Tensor) -> Tensor:
        return _both_terms(weights, self.k_ij.abs(), self.k_jk.abs()).mul_(self.q.abs()).sum(-1)

    def dropout_factor(self) -> Tensor | None:
        args = self.args
        if args.seed is None:
            return None
        ranges = [range(s.start, s.stop) for s in self.block]
        keep = dropout.keep_mask(args.seed, args.dropout_p, ranges)
        return keep.to(self.q.dtype).div_(1 - args.dropout_p)


def forward(problem: Problem, args: FloydArgs, result: Result) -> None:
    if _skips_padding(args):
        for buffer, value in zip(result, (0, -math.inf, -math.inf), strict=True):
            if buffer is not None:
                buffer.fill_(value)
    for block in _blocks(args):
        part, pairs = _Block(args, block, working_dtype(args)), block[:4]
        weights = part.scores()
        divisor, result.lse[pairs], peak = exponentiate_(weights)
        if result.row_max is not None:
            result.row_max[pairs] = peak
        if (factor := part.dropout_factor()) is not None:
            weights *= factor
        torch.div(_both_terms(weights, part.v_ij, part.v_jk), divisor, out=result.out[pairs])


def _add(total: Tensor, term: Tensor, first: bool) -> None:
    """The first term is copied, which saves clearing the total."""
    if first:
        total.copy_(term)
    else:
        total.add_(term)


def backward(
    problem: Problem,
    args: FloydArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    dtype = working_dtype(args)
    totals = {
        name: grad if grad.dtype == dtype else torch.empty_like(grad, dtype=dtype)
        for name, grad in grads.items()
        if name != "q"
    }
    for name, total in {"q": grads["q"], **totals}.items():
        if name == "bias" or _skips_padding(args):
            total.zero_()
    for block in _blocks(args):
        first_rows, first_columns = (axis.start == 0 for axis in block[2:4])
        part, pairs = _Block(args, block, dtype), block[:4]
        weights = kept = part.scores()
        grad_lse = None if upstream.lse is None else part.cleared(upstream.lse[pairs], "ik")
        rows = RowGradients(
            *peak_and_total_(weights),
            functools.partial(part.term_sizes, weights),
            (result.out[pairs], result.lse[pairs]),
            (part.cleared(upstream.out[pairs], "ik"), grad_lse),
        )
        grad_out = rows.grad_out.contiguous()
        grad_weights = _both_terms(grad_out, part.v_ij.mT, part.v_jk.mT)
        if (factor := part.dropout_factor()) is not None:
            kept = weights * factor
            grad_weights *= factor
        grad_scores = rows.grad_scores_(weights, grad_weights)
        if "bias" in totals:
            grad_bias = broadcast_part(totals["bias"], block)
            grad_bias += grad_scores.sum_to_size(grad_bias.shape)
        if args.softcap is not None:
            grad_scores *= part.tanh.square_().neg_().add_(1)
        torch.mul(_both_terms(grad_scores, part.k_ij, part.k_jk), args.scale, out=grads["q"][pairs])
        q = part.q if args.softcap is None else part.q * part.later_scale
        for kind, per_pivot, per_pair in (("k", grad_scores, q), ("v", kept, grad_out)):
            _add(part.ij(totals[f"{kind}_ij"]), per_pivot.mT @ per_pair, first_columns)
            by_column = per_pivot.transpose(2, 3).mT @ per_pair.transpose(2, 3)
            _add(part.jk(totals[f"{kind}_jk"]), by_column, first_rows)
    for name, total in totals.items():
        grads[name].copy_(total)
