"""The share of dense attention that a pattern keeps."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.patterns import _inputs, _sample
from attn_dispatch.plugin import accumulation_dtype, schedules

_TILED_OPS = ("block_sparse", "sliding_tile", "sliding_chunk_2d")


def recall(
    op: str,
    q: Tensor,
    k: Tensor,
    block_mask: Tensor | None = None,
    *,
    samples: int | None = 1024,
    seed: int = 0,
    **options: Any,
) -> Tensor:
    """The share of dense attention's weight that a pattern keeps, averaged over queries: `[B,H]`.

    For one query it is `exp(lse_sparse - lse_dense)`. Dense attention sees every key but padding,
    which may hold NaN. A query that holds NaN is left out, unless it sees every key.

    Args:
        op: "block_sparse", "sliding_tile" or "sliding_chunk_2d".
        q, k, block_mask, options: As that op takes them, but no bias.
        samples: How many queries to measure; None for all.
        seed: Which queries those are. torch's random state plays no part.
    """
    if op not in _TILED_OPS:
        raise _inputs.wrong("op", f"is {op!r}", " or ".join(map(repr, _TILED_OPS)))
    for name in ("rel_bias", "global_bias"):
        if options.get(name) is not None:
            expected = "none, since dense attention has no bias for the keys outside the pattern"
            raise _inputs.wrong(name, "is given", expected)
    if block_mask is not None:
        options["block_mask"] = block_mask
    args = _inputs.described(op, q, k, options)._replace(q=q, k=k, v=k)
    args, padding, first_padded = _with_data(op, args, options)
    rows = _sample.sampled_rows(q, samples, seed)
    batch, heads = q.shape[:2]
    dtype = accumulation_dtype(q.dtype)
    if not (q.numel() and k.numel()):
        return q.new_ones(batch, heads, dtype=dtype)

    parts = []
    for part in _sample.in_parts(rows, batch * heads * k.shape[2]):
        seen = schedules.visible(args, part).expand(batch, heads, -1, -1)
        lost = q.new_empty(batch, heads, len(part), dtype=dtype)
        for row, some, weights in _sample.dense_weights(
            q, k, part, args.scale, padding, first_padded
        ):
            weights.masked_fill_(seen[row, some], 0)
            if padding is not None:  # These weights are NaN, not 0, for a query that holds NaN.
                weights.narrow(2, first_padded, padding.shape[1]).masked_fill_(padding[row], 0)
            lost[row, some] = weights.sum(-1)
        parts.append(lost)
    lost = torch.cat(parts, 2)
    counted = ~(q[:, :, rows].isnan().any(-1) & lost.isnan())
    return (1 - lost.where(counted, 0).sum(-1) / counted.sum(-1)).clamp(min=0)


def _with_data(op: str, args: Any, options: dict[str, Any]) -> tuple[Any, Tensor | None, int]:
    """The Args with the caller's mask and lengths, and the padding as `dense_weights` takes it."""
    batch, device = len(args.q), args.q.device
    if op == "sliding_tile" and args.text_len is not None:
        text_len = _inputs.lengths_on(device, "text_len", options["text_len"], args.text_tokens)
        padding = _sample.text_padding(text_len, args.text_tokens, batch)
        return args._replace(text_len=text_len.view(-1)), padding, args.text_start
    if op == "sliding_chunk_2d" and args.neighbor is not None:
        neighbor = _inputs.lengths_on(device, "neighbor", options["neighbor"], 1, least=-1)
        return args._replace(neighbor=neighbor), None, 0
    if op != "block_sparse":
        return args, None, 0
    args = args._replace(block_mask=options["block_mask"].view(args.block_mask.shape))
    if args.kv_block_sizes is None:
        return args, None, 0
    sizes = _inputs.lengths_on(device, "kv_block_sizes", options["kv_block_sizes"], args.block_size)
    sizes, keys = (
        sizes.view(args.kv_block_sizes.shape),
        torch.arange(args.k.shape[2], device=device),
    )
    padding = keys % args.block_size >= sizes[:, keys // args.block_size]
    return args._replace(kv_block_sizes=sizes), padding.expand(batch, -1), 0
