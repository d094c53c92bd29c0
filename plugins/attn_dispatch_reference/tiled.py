"""block_sparse, sliding_tile and sliding_chunk_2d: dense attention on gathered tiles."""

import functools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from attn_dispatch.plugin import Problem, Result, SlidingChunk2dArgs, Upstream, schedules
from attn_dispatch_reference.precision import working_dtype
from attn_dispatch_reference.softmax import (
    RowGradients,
    exponentiate_,
    max_scores,
    peak_and_total_,
    term_sizes,
)


class _Bias:
    """The two biases of sliding_chunk_2d as one table, and its gradient."""

    def __init__(self, args: SlidingChunk2dArgs, dtype: torch.dtype) -> None:
        self.args = args
        self.table = schedules.bias_table(args, dtype, cropped=True)
        self.grad = torch.zeros_like(self.table)

    @staticmethod
    def of(args: schedules.TiledArgs, dtype: torch.dtype) -> "_Bias | None":
        if not isinstance(args, SlidingChunk2dArgs):
            return None
        return None if args.rel_bias is None and args.global_bias is None else _Bias(args, dtype)

    def add_to(self, scores: Tensor, step: schedules.Step) -> None:
        pairs = step.queries[..., None], step.keys[:, None]
        columns = schedules.bias_index(self.args, *pairs, cropped=True)
        self.index = columns.add_(step.head[..., None] * self.table.shape[1]).flatten()
        scores += self.table.flatten()[self.index].view_as(scores)

    def accumulate(self, grad_scores: Tensor) -> None:
        """Take the gradient of the scores last given to `add_to`."""
        self.grad.view(-1).index_add_(0, self.index, grad_scores.flatten())

    def write(self, grads: Mapping[str, Tensor]) -> None:
        split = self.table.shape[1] - 1 - self.args.num_global
        if "rel_bias" in grads:
            reached = schedules.crop_bias(self.args, grads["rel_bias"].zero_())
            reached.copy_(self.grad[:, :split].reshape(reached.shape))
        if "global_bias" in grads:
            grads["global_bias"].copy_(self.grad[:, split:-1])


def _scores(q: Tensor, k: Tensor, step: schedules.Step, bias: _Bias | None) -> Tensor:
    scores = q @ k.mT
    if bias is not None:
        bias.add_to(scores, step)
    return scores if step.visible is None else scores.masked_fill_(~step.visible, -math.inf)


def forward(problem: Problem, args: schedules.TiledArgs, result: Result) -> None:
    dtype = working_dtype(args)
    bias = _Bias.of(args, dtype)
    result.out.zero_()
    result.lse.fill_(-math.inf)
    for step in schedules.steps(args, max_scores(args.q.device)):
        q = step.read_queries(args.q).to(dtype).mul_(args.scale)
        scores = _scores(q, step.read_keys(args.k).to(dtype), step, bias)
        divisor, lse, _ = exponentiate_(scores)
        step.write_queries(result.out, (scores @ step.read_keys(args.v).to(dtype)).div_(divisor))
        step.write_queries(result.lse, lse)


def backward(
    problem: Problem,
    args: schedules.TiledArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    dtype = working_dtype(args)
    bias = _Bias.of(args, dtype)
    grads["q"].zero_()
    grad_k, grad_v = (args.k.new_zeros(args.k.shape, dtype=dtype) for _ in "kv")
    for step in schedules.steps(args, max_scores(args.q.device)):
        q = step.read_queries(args.q).to(dtype).mul_(args.scale)
        k, v = step.read_keys(args.k).to(dtype), step.read_keys(args.v).to(dtype)
        weights = _scores(q, k, step, bias)
        rows = RowGradients(
            *peak_and_total_(weights),
            functools.partial(term_sizes, weights, q, k),
            (step.read_queries(result.out), step.read_queries(result.lse)),
            (
                step.read_queries(upstream.out),
                None if upstream.lse is None else step.read_queries(upstream.lse),
            ),
        )
        grad_scores = rows.grad_scores_(weights, rows.grad_out @ v.mT)
        step.write_queries(grads["q"], (grad_scores @ k).mul_(args.scale))
        step.add_keys(grad_k, grad_scores.mT @ q)
        step.add_keys(grad_v, weights.mT @ rows.grad_out)
        if bias is not None:
            bias.accumulate(grad_scores)
    grads["k"].copy_(grad_k)
    grads["v"].copy_(grad_v)
    if bias is not None:
        bias.write(grads)
