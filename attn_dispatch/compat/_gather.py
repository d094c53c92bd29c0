"""Reorders the tokens of `[B,H,S,D]`, differentiably, into the memory order of `[B,S,H,D]`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

import attn_dispatch as ad

_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_TOKENS_IN_PROGRAM = 64


@functools.cache
def _has_triton() -> bool:
    return any(status.name == "triton" and status.available for status in ad.backends())


def has_kernel(x: Tensor) -> bool:
    """Whether `permuted_with_means` serves `x`. A compiler writes its own gather, and fuses it."""
    eager = not torch.compiler.is_compiling()
    return eager and x.is_cuda and x.dtype in _KERNEL_DTYPES and _has_triton()


def permuted(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    if has_kernel(x):  # torch's own is three times slower for a batch, and for any other layout.
        return _gathered(x, order, inverse, None, False)[0]
    tokens: Tensor = _Select.apply(x.transpose(1, 2), order, inverse)
    return tokens.transpose(1, 2)


def permuted_with_means(
    x: Tensor, order: Tensor, inverse: Tensor, block_size: int, *, skips_nan: bool
) -> Sequence[Tensor]:
    """Also the fp32 means `[B,H,blocks,D]`, without a gradient and without a second pass."""
    return _gathered(x, order, inverse, block_size, skips_nan)


def _gathered(x: Tensor, order: Tensor, inverse: Tensor, *options: Any) -> Sequence[Tensor]:
    # The op alone costs the host less, but would drop a tangent, which the Function refuses.
    tracked = x.requires_grad or unpack_dual(x).tangent is not None
    results: Sequence[Tensor] = (
        _Gather.apply(x, order, inverse, *options) if tracked else _gather(x, order, *options)
    )
    return results


class _Select(torch.autograd.Function):
    """On `[B,S,H,D]`. Its gradient is a gather too, where autograd's would add atomically."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(1, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(1, *ctx.saved_tensors), None, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor, *options: Any) -> Any:
        ctx.save_for_backward(inverse)
        out, *means = _gather(x, order, *options)
        ctx.mark_non_differentiable(*means)
        return out, *means

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        return _gather(grad, *ctx.saved_tensors, None, False)[0], None, None, None, None


def _empty_results(x: Tensor, _order: Tensor, block_size: int | None, _: bool) -> list[Tensor]:
    batch, heads, length, head_size = x.shape
    width = heads * head_size
    out = x.new_empty_strided(x.shape, (length * width, head_size, width, 1))
    if block_size is None:
        return [out]
    shape = (batch, heads, (length + block_size - 1) // block_size, head_size)
    return [out, x.new_empty(shape, dtype=torch.float32)]


def _run(x: Tensor, order: Tensor, block_size: int | None, skips_nan: bool) -> list[Tensor]:
    from attn_dispatch.compat._gather_triton import gather

    results = _empty_results(x, order, block_size, skips_nan)
    if x.numel():
        means = None if block_size is None else results[1]
        gather(x, order, results[0], means, block_size or _TOKENS_IN_PROGRAM, skips_nan)
    return results


# An op, so that dispatch modes see the kernel, and lazy or fake tensors never reach it.
_library = torch.library.Library("attn_dispatch", "FRAGMENT")
_library.define(
    "gather_tokens(Tensor x, Tensor order, int? block_size, bool skips_nan) -> Tensor[]"
)
_library.impl("gather_tokens", _run, "CompositeExplicitAutograd")
torch.library.register_fake("attn_dispatch::gather_tokens", _empty_results, lib=_library)
_gather = torch.ops.attn_dispatch.gather_tokens.default
