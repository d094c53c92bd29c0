"""Attention between whole blocks, in one call of the vendor's block-sparse op.

That op has no mask within a block, and only a sequence's last block may be short. Blocks of 64
keys are brought to its 128 by giving each key twice, which halves every weight and changes no
output.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch_ascend import limits, sparse_op
from attn_dispatch_ascend.conventions import blanked
from attn_dispatch_ascend.sparse_op import Operands, Rows


class Blocks(NamedTuple):
    chosen: Tensor
    """Boolean, `[B or 1, H or 1, query blocks, key blocks]`."""
    size: int
    full: bool
    """Whether every query is known to see a key, and every key but padding to be seen."""
    padding: Tensor | None = None
    """`[B or 1, keys]`: True for keys in no chosen block or past the count, which may hold NaN."""
    key_counts: Sequence[int] | None = None
    """One for each entry of the batch, at least 1."""


class _Call:
    def __init__(self, operands: Operands, blocks: Blocks) -> None:
        self.blocks, self.repeats = blocks, limits.key_repeats(blocks.size)
        (batch, _, queries, _), keys = operands.q.shape, operands.k.shape[2]
        self.padding = None if blocks.padding is None else blocks.padding[:, None, :, None]
        self.empty: Tensor | None = None
        chosen = blocks.chosen
        if not blocks.full:
            # The vendor leaves a row without keys unwritten, so it is shown the first block.
            empty = ~chosen.any(3)
            self.empty = self.by_token(empty, queries)
            chosen = chosen.clone()
            chosen[..., 0] |= empty
        key_counts = [count * self.repeats for count in blocks.key_counts or [keys] * batch]
        shape = (blocks.size, blocks.size * self.repeats)
        self.pattern = sparse_op.Pattern("BNSD", chosen, shape, [queries] * batch, key_counts)

    def by_token(self, by_block: Tensor, tokens: int) -> Tensor:
        numbers = torch.arange(tokens, device=by_block.device) // self.blocks.size
        return by_block.index_select(2, numbers)[..., None]

    def keys(self, tensor: Tensor, group: int = 1) -> Tensor:
        """Keys or values as the vendor gets them, with each head `group` times."""
        copies = blanked(tensor, self.padding)[:, :, None, :, None]
        return copies.expand(-1, -1, group, -1, self.repeats, -1).flatten(3, 4).flatten(1, 2)


def forward(operands: Operands, blocks: Blocks) -> tuple[Tensor, Tensor]:
    call = _Call(operands, blocks)
    given = operands._replace(k=call.keys(operands.k), v=call.keys(operands.v))
    out, lse = sparse_op.forward(given, call.pattern)
    lse = blanked(lse - math.log(call.repeats), call.empty, -math.inf)
    return blanked(out, call.empty), lse[..., 0]


def backward(operands: Operands, blocks: Blocks, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """`rows` may come from attention over more keys than these."""
    call, (q, k, v, scale) = _Call(operands, blocks), operands
    group = q.shape[1] // k.shape[1]
    given = Operands(blanked(q, call.empty), call.keys(k, group), call.keys(v, group), scale)
    lse = blanked(rows.lse + math.log(call.repeats), call.empty)
    rows = Rows(blanked(rows.grad_out, call.empty), rows.out, lse)
    grad_q, grad_k, grad_v = sparse_op.backward(given, call.pattern, rows)

    unseen = None if blocks.full else call.by_token(~blocks.chosen.any(2), k.shape[2])
    if call.padding is not None:
        unseen = call.padding if unseen is None else unseen | call.padding

    def summed(grad: Tensor) -> Tensor:
        copies = grad.unflatten(2, (-1, call.repeats))
        if unseen is not None:
            copies.masked_fill_(unseen[..., None], 0)
        if group * call.repeats == 1:
            return grad
        return copies.unflatten(1, (-1, group)).sum((2, 4), dtype=torch.float32).to(grad.dtype)

    return blanked(grad_q, call.empty), summed(grad_k), summed(grad_v)
