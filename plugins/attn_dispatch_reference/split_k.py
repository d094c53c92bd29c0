"""split_k, over chunks of the cache. Lengths stay on their device, so nothing synchronises."""

import functools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from attn_dispatch.plugin import Problem, Result, SplitKArgs, Upstream
from attn_dispatch_reference.precision import split_scale, working_dtype
from attn_dispatch_reference.softmax import RowGradients, peak_and_total_, term_sizes, weights_
from attn_dispatch_reference.split_k_chunks import Block, Chunk, blocks

_Part = tuple[Tensor, Tensor, Tensor]
"""Each row's top score, and under weights relative to it, their sum and that of the values."""


def _attended(chunk: Chunk, q: Tensor) -> _Part:
    weights = chunk.scores(q, chunk.k(q.dtype))
    return *peak_and_total_(weights), weights @ chunk.v(q.dtype)


def _joined(first: _Part, second: _Part) -> _Part:
    """Not by their LSEs, in which a huge bias would round the sums away."""
    peak = torch.maximum(first[0], second[0])
    a, b = weights_(torch.stack([first[0], second[0]], -1), peak).unbind(-1)
    return peak, a * first[1] + b * second[1], a[..., None] * first[2] + b[..., None] * second[2]


def forward(problem: Problem, args: SplitKArgs, result: Result) -> None:
    args, dtype = args.without_repeated_heads(), working_dtype(args)
    for block, step in blocks(args):
        q = block.grouped(args.q).to(dtype) * split_scale(args)[0]
        parts = (_attended(chunk, q) for chunk in block.chunks(step))
        peak, total, out = functools.reduce(_joined, parts)
        if (sinks := block.sinks(dtype)) is not None:
            sink = sinks, torch.ones_like(sinks), out.new_zeros(())
            peak, total, out = _joined((peak, total, out), sink)
        result.out[block.index] = block.by_head(out.div_(total.clamp(min=1)[..., None]))
        result.lse[block.index] = block.by_head(peak + total.log())


def _row_sums(
    block: Block, step: int, q: Tensor, grad_out: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's top score, and its sums of weights, weighted gradients and `term_sizes`."""
    sinks = block.sinks(q.dtype)
    peak = q.new_full(q.shape[:-1], -math.inf) if sinks is None else sinks.clone()
    sums = q.new_zeros(*peak.shape, 3)
    sums[..., 0] = peak != -math.inf
    for chunk in block.chunks(step):
        k = chunk.k(q.dtype)
        scores = chunk.scores(q, k)
        previous, peak = peak, torch.maximum(peak, scores.amax(-1))
        weights = weights_(scores, peak)
        weighted = (grad_out @ chunk.v(q.dtype).mT).mul_(weights).sum(-1)
        sums *= weights_(previous[..., None], peak)
        sums += torch.stack([weights.sum(-1), weighted, term_sizes(weights, q, k)], -1)
    return peak, sums[..., 0], sums[..., 1], sums[..., 2]


def backward(
    problem: Problem,
    args: SplitKArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    dtype, (q_scale, later_scale) = working_dtype(args), split_scale(args)
    totals = {
        name: grad.zero_() if grad.dtype == dtype else grad.new_zeros(grad.shape, dtype=dtype)
        for name, grad in grads.items()
        if name != "q"
    }
    for block, step in blocks(args):
        q, grad_out = (block.grouped(t).to(dtype) for t in (args.q, upstream.out))
        q = q * q_scale
        grad_lse = None if upstream.lse is None else block.grouped(upstream.lse)
        peak, total, weighted, sizes = _row_sums(block, step, q, grad_out)
        forward = block.grouped(result.out), block.grouped(result.lse)
        softmax = RowGradients(peak, total, sizes.clone, forward, (grad_out, grad_lse))
        means = softmax.means(weighted * softmax.factor)
        if "sinks" in totals and (sinks := block.sinks(dtype)) is not None:
            shares = weights_(sinks[..., None].clone(), peak)
            totals["sinks"] -= block.by_head(shares * means).sum((0, 2, 3))
        grad_q = torch.zeros_like(q)
        for chunk in block.chunks(step):
            k = chunk.k(dtype)
            weights = weights_(chunk.scores(q, k), peak)
            grad_weights = (grad_out @ chunk.v(dtype).mT).mul_(softmax.factor[..., None])
            grad_scores = grad_weights.sub_(means).mul_(weights)
            if "bias" in totals:
                grad_bias = chunk.bias_part(totals["bias"])
                grad_bias += block.by_head(grad_scores).sum_to_size(grad_bias.shape)
            if args.softcap is not None:
                grad_scores *= chunk.tanh.square_().neg_().add_(1)
            grad_q += grad_scores @ k
            if "k" in totals:  # An fp8 cache has no gradient.
                chunk.add(totals["k"], grad_scores.mT @ (q * later_scale))
                chunk.add(totals["v"], weights.mT @ softmax.grad_out)
        grads["q"][block.index] = block.by_head(grad_q.mul_(args.scale))
    for name, total in totals.items():
        grads[name].copy_(total)
