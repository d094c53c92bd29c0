"""split_k, over chunks of the cache. Lengths stay on their device, so nothing synchronises."""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from attn_dispatch import merge
from attn_dispatch.plugin import Problem, Result, SplitKArgs, Upstream
from attn_dispatch_reference.precision import working_dtype
from attn_dispatch_reference.softmax import (
    RowGradients,
    exponentiate_,
    max_scores,
    term_sizes,
    weights_,
)

# Rows of a batch go in groups, so that a chunk keeps about this many keys. On a CPU smaller groups
# pay, since each stops at its own longest row.
_KEYS_PER_CHUNK, _KEYS_PER_CPU_CHUNK = 256, 1024


class _Chunk:
    """A range of keys for some rows of the batch. A group's queries form one matrix."""

    def __init__(self, args: SplitKArgs, rows: slice, keys: range, bounds: tuple[Tensor, Tensor]):
        self.args, self.rows, self.keys = args, rows, slice(keys.start, keys.stop)
        starts, ends = (bound[rows].view(-1, 1, 1, 1) for bound in bounds)
        places = torch.arange(keys.start, keys.stop, device=args.q.device)
        self.hidden = (places < starts) | (places >= ends)
        self.padding = self.hidden.mT
        length = args.q.shape[2]
        if args.causal and length > 1:
            group = args.q.shape[1] // args.k.shape[1]
            lag = torch.arange(length, 0, -1, device=places.device).repeat(group)[:, None]
            self.hidden = self.hidden | (places > ends - lag)
        self.slots: tuple[Tensor, Tensor] | None = None
        if args.page_table is not None:
            pages, _, page_size, _ = args.k.shape
            table = args.page_table[rows][:, places // page_size].clamp(0, pages - 1).long()
            self.slots = table, (places % page_size).expand_as(table)

    def read(self, cache: Tensor, dtype: torch.dtype) -> Tensor:
        if self.slots is None:
            part = cache[self.rows, :, self.keys]
        else:
            part = cache.transpose(1, 2)[self.slots].transpose(1, 2)
        unbounded = self.args.kv_lens is None and self.args.kv_starts is None
        if unbounded or (part.is_cpu and not self.padding.any()):
            return part.to(dtype)
        return part.masked_fill(self.padding, 0).to(dtype)

    def add(self, total: Tensor, values: Tensor) -> None:
        values = values.masked_fill_(self.padding, 0)
        if self.slots is None:
            total[self.rows, :, self.keys] += values
        else:
            total.transpose(1, 2).index_put_(self.slots, values.transpose(1, 2), accumulate=True)

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        return (q @ k.mT).masked_fill_(self.hidden, -math.inf)


def _chunks(args: SplitKArgs) -> Iterator[tuple[slice, Iterator[_Chunk]]]:
    batch, heads, length, head_size = args.q.shape
    per_key = max(heads * length, args.k.shape[1] * head_size)
    budget = max(1, max_scores(args.q.device) // per_key)
    keys_per_chunk = _KEYS_PER_CPU_CHUNK if args.q.is_cpu else _KEYS_PER_CHUNK
    row_step = max(1, min(batch, budget // min(args.capacity, keys_per_chunk)))
    key_step = budget // row_step
    bounds = args.key_range()
    for row in range(0, batch, row_step):
        rows = slice(row, row + row_step)
        # Reading the lengths is free on the CPU, and skips the unused end of the cache.
        end = max(1, int(bounds[1][rows].max())) if args.q.is_cpu else args.capacity
        spans = (range(first, min(first + key_step, end)) for first in range(0, end, key_step))
        yield rows, (_Chunk(args, rows, keys, bounds) for keys in spans)


def _grouped(tensor: Tensor, args: SplitKArgs) -> Tensor:
    """`[B,H,Sq,...]` as `[B,Hkv,group*Sq,...]`."""
    return tensor.unflatten(1, (args.k.shape[1], -1)).flatten(2, 3)


def forward(problem: Problem, args: SplitKArgs, result: Result) -> None:
    args, dtype = args.without_repeated_heads(), working_dtype(args)
    for rows, chunks in _chunks(args):
        q = _grouped(args.q[rows], args).to(dtype) * args.scale
        outs: list[Tensor] = []
        lses: list[Tensor] = []
        for chunk in chunks:
            scores = chunk.scores(q, chunk.read(args.k, dtype))
            divisor, lse, _ = exponentiate_(scores)
            outs.append((scores @ chunk.read(args.v, dtype)).div_(divisor))
            lses.append(lse)
            if len(outs) > 1:
                outs, lses = ([part] for part in merge(outs, lses))
        result.out[rows] = outs[0].reshape(result.out[rows].shape)
        result.lse[rows] = lses[0].reshape(result.lse[rows].shape)


def _row_sums(
    chunks: Iterable[_Chunk], q: Tensor, grad_out: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's top score, and its sums of weights, weighted gradients and `term_sizes`."""
    peak = q.new_full(q.shape[:-1], -math.inf)
    sums = q.new_zeros(*peak.shape, 3)
    for chunk in chunks:
        k, v = chunk.read(chunk.args.k, q.dtype), chunk.read(chunk.args.v, q.dtype)
        scores = chunk.scores(q, k)
        previous, peak = peak, torch.maximum(peak, scores.amax(-1))
        weights = weights_(scores, peak)
        weighted = (grad_out @ v.mT).mul_(weights).sum(-1)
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
    dtype = working_dtype(args)
    grad_k, grad_v = (args.k.new_zeros(args.k.shape, dtype=dtype) for _ in "kv")
    for (rows, first_pass), (_, chunks) in zip(_chunks(args), _chunks(args), strict=True):
        q, grad_out = (_grouped(t[rows], args).to(dtype) for t in (args.q, upstream.out))
        q = q * args.scale
        grad_lse = None if upstream.lse is None else _grouped(upstream.lse[rows], args)
        peak, total, weighted, sizes = _row_sums(first_pass, q, grad_out)
        forward = _grouped(result.out[rows], args), _grouped(result.lse[rows], args)
        softmax = RowGradients(peak, total, sizes.clone, forward, (grad_out, grad_lse))
        means = softmax.means(weighted * softmax.factor)
        grad_q = torch.zeros_like(q)
        for chunk in chunks:
            k, v = chunk.read(args.k, dtype), chunk.read(args.v, dtype)
            weights = weights_(chunk.scores(q, k), peak)
            grad_weights = (grad_out @ v.mT).mul_(softmax.factor[..., None])
            grad_scores = grad_weights.sub_(means).mul_(weights)
            grad_q += grad_scores @ k
            chunk.add(grad_k, grad_scores.mT @ q)
            chunk.add(grad_v, weights.mT @ softmax.grad_out)
        grads["q"][rows] = grad_q.mul_(args.scale).reshape(grads["q"][rows].shape)
    grads["k"].copy_(grad_k)
    grads["v"].copy_(grad_v)
