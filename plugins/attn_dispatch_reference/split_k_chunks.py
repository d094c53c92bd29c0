"""Cuts a split_k call into blocks of queries and chunks of keys, each of bounded size."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attn_dispatch.plugin import SplitKArgs
from attn_dispatch_reference.precision import split_scale
from attn_dispatch_reference.softmax import broadcast_part, max_scores

# Rows of a batch go in groups, so that a chunk keeps about this many keys. On a CPU smaller groups
# pay, since each stops at its own longest row.
_KEYS_PER_CHUNK, _KEYS_PER_CPU_CHUNK = 256, 1024
# Queries are cut so that a chunk keeps this many, which outweigh the merging of its output.
_KEYS_PER_LONG_CHUNK = 1024


class Block:
    """Some queries of some rows of the batch. Those of a group of heads form one matrix."""

    def __init__(
        self, args: SplitKArgs, rows: slice, queries: range, bounds: tuple[Tensor, Tensor]
    ):
        self.args, self.rows, self.queries = args, rows, slice(queries.start, queries.stop)
        self.index = rows, slice(None), self.queries
        self.starts, self.ends = (bound[rows].view(-1, 1, 1, 1) for bound in bounds)
        self.last_keys = None
        """Of each query, if they differ."""
        if args.causal and args.q.shape[2] > 1:
            places = torch.arange(queries.start, queries.stop, device=args.q.device)
            self.last_keys = self.ends - args.q.shape[2] + places[:, None]

    def grouped(self, tensor: Tensor) -> Tensor:
        """Its part of a tensor `[B,H,Sq,...]`, as `[B,Hkv,group*queries,...]`."""
        part = tensor[self.index]
        return part.reshape(part.shape[0], self.args.k.shape[1], -1, *part.shape[3:])

    def by_head(self, grouped: Tensor) -> Tensor:
        """Back to `[B,H,queries,...]`; a view of a contiguous tensor."""
        rows, _, _, *rest = grouped.shape
        return grouped.reshape(rows, self.args.q.shape[1], -1, *rest)

    def sinks(self, dtype: torch.dtype) -> Tensor | None:
        sinks = self.args.sinks
        if sinks is None:
            return None
        return self.grouped(sinks.to(dtype)[:, None].expand(self.args.q.shape[:3]))

    def _keys(self) -> range:
        """Those that it may see. Lengths are read only on a CPU, where that is free."""
        args = self.args
        first, shortest, longest = 0, args.capacity if args.kv_lens is None else 0, args.capacity
        if args.q.is_cpu:
            ends = self.ends.flatten().tolist()
            first, shortest, longest = min(self.starts.flatten().tolist()), min(ends), max(ends)
        if args.window is not None:
            first = max(first, shortest - args.q.shape[2] + self.queries.start - args.window + 1)
        end = longest - (args.q.shape[2] - self.queries.stop if args.causal else 0)
        return range(first, end) or range(1)

    def chunks(self, step: int) -> Iterator["Chunk"]:
        keys = self._keys()
        return (Chunk(self, keys[first : first + step]) for first in range(0, len(keys), step))


class Chunk:
    """A range of keys for a block of queries."""

    def __init__(self, block: Block, keys: range) -> None:
        args = block.args
        self.args, self.block, self.keys = args, block, slice(keys.start, keys.stop)
        places = torch.arange(keys.start, keys.stop, device=args.q.device)
        self.hidden = (places < block.starts) | (places >= block.ends)
        self.padding = self.hidden.mT
        if block.last_keys is not None:
            self.hidden = self.hidden | (places > block.last_keys)
            if args.window is not None:
                self.hidden |= places <= block.last_keys - args.window
        self.slots: tuple[Tensor, Tensor] | None = None
        if args.page_table is not None:
            pages, _, page_size, _ = args.k.shape
            table = args.page_table[block.rows][:, places // page_size].clamp(0, pages - 1).long()
            self.slots = table, (places % page_size).expand_as(table)

    def _read(self, cache: Tensor, scale: Tensor | float | None, dtype: torch.dtype) -> Tensor:
        args = self.args
        # torch can do little with fp8 but convert it.
        stored = cache.view(torch.uint8) if cache.element_size() == 1 else cache
        if self.slots is None:
            part = stored[self.block.rows, :, self.keys]
        else:
            part = stored.transpose(1, 2)[self.slots].transpose(1, 2)
        unbounded = args.kv_lens is None and args.kv_starts is None and args.window is None
        if not (unbounded or (part.is_cpu and not self.padding.any())):
            part = part.masked_fill(self.padding, 0)
        part = (part if stored is cache else part.view(cache.dtype)).to(dtype)
        if scale is None:
            return part
        return part.mul_(scale[:, None, None] if isinstance(scale, Tensor) else scale)

    def k(self, dtype: torch.dtype) -> Tensor:
        return self._read(self.args.k, self.args.k_scale, dtype)

    def v(self, dtype: torch.dtype) -> Tensor:
        return self._read(self.args.v, self.args.v_scale, dtype)

    def add(self, total: Tensor, values: Tensor) -> None:
        """Add to its part of a tensor that is laid out like the cache."""
        values = values.masked_fill_(self.padding, 0)
        if self.slots is None:
            total[self.block.rows, :, self.keys] += values
        else:
            total.transpose(1, 2).index_put_(self.slots, values.transpose(1, 2), accumulate=True)

    def bias_part(self, bias: Tensor) -> Tensor:
        return broadcast_part(bias, (*self.block.index, self.keys))

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        args, scores = self.args, q @ k.mT
        if args.softcap is not None:
            self.tanh = scores.mul_(split_scale(args)[1] / args.softcap).tanh_()
            scores = self.tanh * args.softcap
        if args.bias is None and self.block.last_keys is None:  # All queries hide the same keys.
            return scores.masked_fill_(self.hidden, -math.inf)
        by_head = self.block.by_head(scores)
        if args.bias is not None:
            by_head += self.bias_part(args.bias).to(scores.dtype)
        return by_head.masked_fill_(self.hidden, -math.inf).view(scores.shape)


def blocks(args: SplitKArgs) -> Iterator[tuple[Block, int]]:
    """Each block, and how many keys go in one of its chunks."""
    batch, heads, length, head_size = args.q.shape
    budget, widest = max_scores(args.q.device), max(head_size, args.v.shape[3])
    per_query = heads * max(widest, min(args.capacity, _KEYS_PER_LONG_CHUNK))
    query_step = max(1, min(length, budget // per_query))
    keys = max(1, budget // max(heads * query_step, args.k.shape[1] * widest))
    keys_per_chunk = min(args.capacity, _KEYS_PER_CPU_CHUNK if args.q.is_cpu else _KEYS_PER_CHUNK)
    row_step = max(1, min(batch, keys // keys_per_chunk, budget // (heads * query_step * widest)))
    bounds = args.key_range()
    for row in range(0, batch, row_step):
        for first in range(0, length, query_step):
            queries = range(first, min(first + query_step, length))
            yield Block(args, slice(row, row + row_step), queries, bounds), keys // row_step
