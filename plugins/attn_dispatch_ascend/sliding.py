"""sliding_tile and sliding_chunk_2d on the vendor's block-sparse op.

One call serves the text and the whole blocks of every tile. The keys that tiles have left over
are gathered once for each place of the window, and go through the same op as dense sequences.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from attn_dispatch.plugin import Problem, Result, SlidingTileArgs, Upstream, schedules
from attn_dispatch_ascend import geometry, limits, parts, sparse_op, tile_layout, whole_blocks
from attn_dispatch_ascend.geometry import Canvas, SlidingArgs
from attn_dispatch_ascend.sparse_op import Operands, Rows
from attn_dispatch_ascend.whole_blocks import Blocks


def _taken(tensor: Tensor, tokens: Tensor | None) -> Tensor:
    return tensor if tokens is None else tensor.index_select(2, tokens)


def _take_into(target: Tensor, tensor: Tensor, tokens: Tensor | None) -> None:
    if tokens is None:
        target.copy_(tensor)
    else:
        torch.index_select(tensor, 2, tokens, out=target)


class _Sequences:
    """One `Leftovers`, for the heads that have its window, in the layout TND."""

    def __init__(
        self, args: SlidingArgs, heads: list[int], leftovers: tile_layout.Leftovers
    ) -> None:
        self.batch, device, block = args.q.shape[0], args.q.device, limits.KEY_BLOCK
        entry = torch.arange(self.batch, device=device)[:, None, None]
        head = torch.tensor(heads, device=device)
        kv_head = head // (args.q.shape[1] // args.k.shape[1])
        queries, keys = (t.to(device)[:, None] for t in (leftovers.queries, leftovers.keys))
        # The indices broadcast to `[B,tokens,heads]`.
        self.step = schedules.Step(entry, head, kv_head, queries, keys, None, None)
        k, v = (self.step.read_keys(t).flatten(0, 1) for t in (args.k, args.v))
        self.operands = Operands(self.rows(args.q), k, v, args.scale)

        counts = leftovers.query_counts * self.batch, leftovers.key_counts * self.batch
        rows, columns = (
            torch.arange(0, max(c), block, device=device) < torch.tensor(c, device=device)[:, None]
            for c in counts
        )
        chosen = rows[:, None, :, None] & columns[:, None, None]
        self.pattern = sparse_op.Pattern("TND", chosen, (block, block), *counts)

    def rows(self, tensor: Tensor) -> Tensor:
        return self.step.read_queries(tensor).flatten(0, 1)

    def _by_entry(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (self.batch, -1))

    def output(self) -> parts.Output:
        out, lse = map(self._by_entry, sparse_op.forward(self.operands, self.pattern))
        return parts.Output(self.step, out, lse[..., 0])

    def gradients(self, rows: Rows) -> parts.Gradients:
        grads = sparse_op.backward(self.operands, self.pattern, Rows(*map(self.rows, rows)))
        return parts.Gradients(self.step, *map(self._by_entry, grads))


class _Call:
    def __init__(self, args: SlidingArgs) -> None:
        self.args, self.block, canvas = args, limits.sparse_block(args), Canvas.of(args)
        self.layout = layout = tile_layout.layout(canvas, self.block)
        self.windows = geometry.windows(args)
        self.visits = {w: tile_layout.visits(canvas, self.block, w) for w in self.windows}
        self.queries, self.slots, self.keys = (
            None if tokens is None else tokens.to(args.q.device)
            for tokens in (layout.queries, layout.slots, layout.keys)
        )

    def operands(self) -> Operands:
        k, v = (_taken(t, self.keys) for t in (self.args.k, self.args.v))
        return Operands(_taken(self.args.q, self.queries), k, v, self.args.scale)

    def blocks(self) -> Blocks:
        args, device, text_start = self.args, self.args.q.device, self.layout.keys_before_text
        masks = {window: visits.chosen.to(device) for window, visits in self.visits.items()}
        chosen = torch.stack([masks[w] for w in (self.windows if len(masks) > 1 else masks)])[None]
        full = all(visits.full for visits in self.visits.values())
        if not isinstance(args, SlidingTileArgs) or args.text_len is None:
            return Blocks(chosen, self.block, full)
        ends = args.text_len.clamp(0, args.text_tokens)[:, None] + text_start
        padding = torch.arange(text_start + args.text_tokens, device=device) >= ends
        chosen = chosen & ~padding[:, None, None, :: self.block]
        return Blocks(chosen, self.block, full, padding, ends[:, 0].expand(len(args.q)).tolist())

    def leftovers(self) -> Iterator[_Sequences]:
        for window, visits in self.visits.items():
            heads = [head for head, own in enumerate(self.windows) if own == window]
            for leftovers in visits.leftovers:
                yield _Sequences(self.args, heads, leftovers)


def _whole_forward(call: _Call, result: Result) -> None:
    out, lse = whole_blocks.forward(call.operands(), call.blocks())
    _take_into(result.out, out, call.slots)
    _take_into(result.lse, lse, call.slots)


def _whole_backward(call: _Call, rows: Rows, grads: Mapping[str, Tensor]) -> None:
    rows = Rows(*(_taken(tensor, call.queries) for tensor in rows))
    if len(call.layout.copies):
        rows.grad_out[:, :, call.layout.copies.to(rows.grad_out.device)] = 0
    grad_q, *of_keys = whole_blocks.backward(call.operands(), call.blocks(), rows)
    _take_into(grads["q"], grad_q, call.slots)
    for name, grad in zip("kv", of_keys, strict=True):
        if call.keys is None:
            grads[name].copy_(grad)
        else:
            grads[name].zero_().index_copy_(2, call.keys, grad)


def forward(problem: Problem, args: SlidingArgs, result: Result) -> None:
    call = _Call(args)
    _whole_forward(call, result)
    parts.merge_outputs(result, map(_Sequences.output, call.leftovers()))


def backward(
    problem: Problem,
    args: SlidingArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    call, rows = _Call(args), Rows(upstream.out, result.out, result.lse[..., None])
    _whole_backward(call, rows, grads)
    parts.add_gradients(grads, (sequences.gradients(rows) for sequences in call.leftovers()))
