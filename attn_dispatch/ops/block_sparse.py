"""Attention between the blocks that a boolean mask chooses."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch._contract import checks
from attn_dispatch._contract.spec import OpSpec, TensorArg
from attn_dispatch._contract.tensors import unexpanded
from attn_dispatch.ops._formula import masked_attention, qkv_bytes, query_rows

# A sum first widens its booleans to int64.
_SUMMED_AT_ONCE = 1 << 20


class BlockSparseArgs(NamedTuple):
    """The arguments of `block_sparse` as a kernel gets them."""

    q: Tensor
    k: Tensor
    v: Tensor
    block_mask: Tensor
    """`[B or 1, H or 1, query blocks, key blocks]`."""
    kv_block_sizes: Tensor | None
    """`[B or 1, key blocks]`."""
    block_size: int
    scale: float
    allow_8bit: bool = False


def normalize(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_mask: Tensor,
    *,
    kv_block_sizes: Tensor | None = None,
    block_size: int = 64,
    allow_8bit: bool = False,
    scale: float | None = None,
) -> BlockSparseArgs:
    checks.check_qkv(q, k, v)
    block_size = checks.integer("block_size", block_size, 1, saturates=True)
    batch, heads = q.shape[:2]
    blocks = (-(-q.shape[2] // block_size), -(-k.shape[2] // block_size))
    fix = f"It has one entry per block of `block_size` = {block_size} tokens."
    if not (
        block_mask.ndim in (3, 4)
        and block_mask.shape[-2:] == blocks
        and checks.broadcasts(block_mask.shape[:-2], (batch, heads))
    ):
        expected = f"[{batch} or 1, {heads} or 1, {blocks[0]}, {blocks[1]}], the first optional"
        raise checks.wrong_shape("block_mask", block_mask, expected, fix)
    if kv_block_sizes is not None and not (
        kv_block_sizes.shape[-1:] == blocks[1:]
        and checks.broadcasts(kv_block_sizes.shape[:-1], (batch,))
    ):
        expected = f"[{blocks[1]}] or [{batch}, {blocks[1]}]"
        raise checks.wrong_shape("kv_block_sizes", kv_block_sizes, expected, fix)
    scale = checks.resolve_scale(scale, q)
    allow_8bit = checks.flag("allow_8bit", allow_8bit)
    return BlockSparseArgs(q, k, v, block_mask, kv_block_sizes, block_size, scale, allow_8bit)


def check_values(args: BlockSparseArgs, names: Collection[str]) -> None:
    if args.kv_block_sizes is not None:
        checks.check_range("kv_block_sizes", args.kv_block_sizes, args.block_size, "`block_size`")


def valid_keys(args: BlockSparseArgs) -> Tensor:
    """How many keys each block holds: `[B or 1, key blocks]`."""
    first = torch.arange(0, args.k.shape[2], args.block_size, device=args.q.device)
    present = (args.k.shape[2] - first).clamp(max=args.block_size)[None]
    if args.kv_block_sizes is None:
        return present
    return torch.minimum(args.kv_block_sizes.clamp(min=0), present)


def chosen_total(block_mask: Tensor, sizes: Tensor | None = None) -> Tensor:
    """For each row of the mask, the sum of the chosen blocks' `[B or 1, key blocks]` sizes, or 1s.

    An axis that is expanded comes back with size 1.
    """
    mask = unexpanded(block_mask, 3)
    entries = max(len(mask), 1 if sizes is None else len(sizes))
    rows = max(1, _SUMMED_AT_ONCE // max(1, entries * mask.shape[1] * mask.shape[3]))
    parts = (part if sizes is None else part * sizes[:, None, None] for part in mask.split(rows, 2))
    return torch.cat([part.sum(-1) for part in parts], 2)


def visible(args: BlockSparseArgs, rows: Tensor) -> Tensor:
    keys = torch.arange(args.k.shape[2], device=args.q.device)
    key_blocks = keys // args.block_size
    chosen = args.block_mask[:, :, rows // args.block_size][..., key_blocks]
    if args.kv_block_sizes is None:
        return chosen
    return chosen & (keys % args.block_size < args.kv_block_sizes[:, None, None, key_blocks])


def dense(args: BlockSparseArgs, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
    rows = query_rows(args.q, rows)
    return masked_attention(args.q[:, :, rows], args.k, args.v, visible(args, rows), args.scale)


def flops(args: BlockSparseArgs) -> int:
    batch, heads, length, head_size = args.q.shape
    keys = chosen_total(args.block_mask, valid_keys(args)).expand(batch, heads, -1)
    first = torch.arange(0, length, args.block_size, device=keys.device)
    return 4 * head_size * int((keys * (length - first).clamp(max=args.block_size)).sum())


SPEC = OpSpec(
    name="block_sparse",
    tensors=(
        *map(TensorArg, "qkv"),
        TensorArg("block_mask", "mask", 4),
        TensorArg("kv_block_sizes", "index", 2),
    ),
    normalize=normalize,
    check_values=check_values,
    dense=dense,
    visible=visible,
    flops=flops,
    bytes=qkv_bytes,
    permissions=("allow_8bit",),
)
