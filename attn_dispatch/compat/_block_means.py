"""The coarse half of `video_sparse_attn`: attention between the means of blocks."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor


def attend_between_means(
    q: Tensor, k: Tensor, v: Tensor, q_sizes: Tensor, kv_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """The output for each block of `[B,H,blocks,tokens,D]`, and the scores that rank the blocks.

    In fp16, whose range holds neither the products nor the gradients' sums over a block, all
    that lies between the means and the output is in fp32.
    """
    device = q.device.type
    casting = device != "meta" and q.dtype != torch.float64 and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if casting else q.dtype
    widened = dtype == torch.float16
    working = torch.float32 if widened else dtype
    q_mean = _BlockMean.apply(q, q_sizes.clamp(min=1), working)
    divisors = kv_sizes.clamp(min=1)
    k_mean, v_mean = _BlockMean.apply(k, divisors, working), _BlockMean.apply(v, divisors, working)
    root = math.sqrt(q.shape[-1])
    with torch.autocast(device, enabled=False) if casting else contextlib.nullcontext():
        products = q_mean @ k_mean.mT
        scores = torch.where(kv_sizes > 0, products / root, -math.inf)
        out = scores.softmax(-1) @ v_mean
    # Rounded as FastVideo rounds them, so that near ties choose the same blocks.
    ranks = scores.detach()
    if widened:
        rounded = products.detach().to(dtype) / root
        ranks = torch.where(rounded.isfinite() & (kv_sizes > 0), rounded, ranks)
    return out, ranks


def spread_like(per_block: Tensor, blocks: Tensor) -> Tensor:
    """Each block's row for each of its tokens, in the shape and dtype of `blocks`."""
    spread: Tensor = _Spread.apply(per_block, blocks.shape[3], blocks.dtype)
    return spread


def _block_sums(blocks: Tensor) -> Tensor:
    return blocks.sum(3, dtype=torch.promote_types(blocks.dtype, torch.float32))


def _for_each_token(per_block: Tensor, tokens: int, dtype: torch.dtype) -> Tensor:
    return per_block.to(dtype, copy=True).unsqueeze(3).expand(-1, -1, -1, tokens, -1)


class _BlockMean(torch.autograd.Function):
    """Sums in fp32 without an fp32 copy of the blocks, in either direction."""

    @staticmethod
    def forward(ctx: Any, blocks: Tensor, sizes: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(sizes)
        ctx.tokens, ctx.dtype = blocks.shape[3], blocks.dtype
        # If the cast returned its own input, torch 2.11's compiler would lose the gradient.
        return (_block_sums(blocks) / sizes[:, None]).to(blocks.dtype).to(dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (sizes,) = ctx.saved_tensors
        return _for_each_token(grad / sizes[:, None], ctx.tokens, ctx.dtype), None, None


class _Spread(torch.autograd.Function):
    """A view that repeats each block's row for its tokens. The gradient is summed in fp32."""

    @staticmethod
    def forward(ctx: Any, per_block: Tensor, tokens: int, dtype: torch.dtype) -> Tensor:
        ctx.dtype = per_block.dtype
        return _for_each_token(per_block, tokens, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _block_sums(grad).to(ctx.dtype, copy=True), None, None
