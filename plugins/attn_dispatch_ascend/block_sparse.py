"""block_sparse on the vendor's block-sparse op. Only blocks that are cut short are gathered."""

from collections.abc import Mapping

import torch
from torch import Tensor

from attn_dispatch.plugin import BlockSparseArgs, Problem, Result, Upstream, unexpanded
from attn_dispatch_ascend import limits, parts, tiled, whole_blocks
from attn_dispatch_ascend.sparse_op import Operands, Rows
from attn_dispatch_ascend.whole_blocks import Blocks


def _divided(args: BlockSparseArgs) -> tuple[Blocks, BlockSparseArgs | None]:
    """The chosen blocks that are whole, and a call for the others that hold a key."""
    size, chosen = limits.sparse_block(args), unexpanded(args.block_mask, 2)
    if args.kv_block_sizes is None:
        return Blocks(chosen, size, full=False), None
    sizes, keys = args.kv_block_sizes, torch.arange(args.k.shape[2], device=chosen.device)
    whole = sizes >= (len(keys) - keys[::size]).clamp(max=size)
    short = (sizes > 0) & ~whole
    padding = ~whole.index_select(1, keys // size)
    blocks = Blocks(chosen & whole[:, None, None], size, full=False, padding=padding)
    return blocks, args._replace(block_mask=chosen & short[:, None, None])


def forward(problem: Problem, args: BlockSparseArgs, result: Result) -> None:
    blocks, rest = _divided(args)
    out, lse = whole_blocks.forward(Operands(args.q, args.k, args.v, args.scale), blocks)
    result.out.copy_(out)
    result.lse.copy_(lse)
    if rest is not None:
        parts.merge_outputs(result, tiled.outputs(rest))


def backward(
    problem: Problem,
    args: BlockSparseArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    blocks, rest = _divided(args)
    operands = Operands(args.q, args.k, args.v, args.scale)
    rows = Rows(upstream.out, result.out, result.lse[..., None])
    for name, grad in zip("qkv", whole_blocks.backward(operands, blocks, rows), strict=True):
        grads[name].copy_(grad)
    if rest is not None:
        parts.add_gradients(grads, tiled.gradients(rest, result, upstream))
