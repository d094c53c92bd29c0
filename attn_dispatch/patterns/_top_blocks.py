"""Chooses a block mask from the means of blocks."""

import functools
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import attn_dispatch as ad
from attn_dispatch.patterns import _inputs, _plain_steps


def top_blocks(
    q: Tensor,
    k: Tensor,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
    block_size: int = 64,
    kv_block_sizes: Tensor | Sequence[int] | None = None,
    q_block_sizes: Tensor | Sequence[int] | None = None,
    scale: float | None = None,
) -> Tensor:
    """A `block_mask` for `block_sparse`: `[B,H,query blocks,key blocks]`. It never waits for a GPU.

    A pair of blocks scores `scale * mean query . mean key`. Each row keeps its best blocks, and of
    equal ones the first. A block without a valid key is never kept.

    Args:
        q, k, block_size, kv_block_sizes, scale: As `block_sparse` takes them. A NaN in `q` is left
            out of the mean, so that it spoils no other query.
        top_k: Keep this many blocks in each row, or all if there are fewer.
        top_p: Or keep the fewest whose softmax weights reach this. 1 keeps all.
        q_block_sizes: How many queries at the start of each block enter its mean. A block with
            none keeps nothing.
    """
    _inputs.check_queries_and_keys(q, k)
    _inputs.check_count("block_size", block_size)
    if (top_k is None) == (top_p is None):
        came = "is missing, as is `top_p`" if top_k is None else "came with `top_p`"
        raise _inputs.wrong("top_k", came, "one of the two")
    if top_k is not None:
        _inputs.check_count("top_k", top_k)
        top_k = min(top_k, _inputs.LARGEST_INTEGER)
    else:
        _inputs.check_share("top_p", top_p)
    if scale is not None and not (_inputs.is_number(scale) and abs(scale) <= sys.float_info.max):
        raise _inputs.wrong("scale", f"is {scale!r}", "a finite Python number")
    block_size = min(block_size, _inputs.LARGEST_INTEGER)
    q_sizes = _block_sizes("q_block_sizes", q_block_sizes, q, block_size)
    kv_sizes = _block_sizes("kv_block_sizes", kv_block_sizes, k, block_size)
    mask: Tensor = torch.ops.attn_dispatch.top_blocks.default(
        q.detach(), k.detach(), q_sizes, kv_sizes, block_size, top_k, top_p, scale
    )
    return mask


def _blocks(tensor: Tensor, block_size: int) -> int:
    return (tensor.shape[2] + block_size - 1) // block_size


def _block_sizes(name: str, given: Any, tensor: Tensor, block_size: int) -> Tensor | None:
    """`[B,blocks]`."""
    if given is None:
        return None
    sizes = _inputs.lengths_on(tensor.device, name, given, block_size)
    batch, blocks = tensor.shape[0], _blocks(tensor, block_size)
    rows_fit = sizes.ndim == 1 or (sizes.ndim == 2 and sizes.shape[0] in (1, batch))
    if not rows_fit or sizes.shape[-1] != blocks:
        expected = f"[{blocks}] or [{batch}, {blocks}], for blocks of {block_size} tokens"
        raise _inputs.wrong(name, f"has shape {list(sizes.shape)}", expected)
    return sizes.expand(batch, blocks)


def _empty_mask(q: Tensor, k: Tensor, _q: Any, _kv: Any, block_size: int, *_: Any) -> Tensor:
    shape = (*q.shape[:2], _blocks(q, block_size), _blocks(k, block_size))
    return q.new_empty(shape, dtype=torch.bool)


@functools.cache
def _triton_runs_on(device: torch.device) -> bool:
    statuses = ad.backends() if device.type == "cuda" else []
    return any(status.name == "triton" and status.available for status in statuses)


def _steps(device: torch.device, dtype: torch.dtype, key_blocks: int) -> Any:
    """The module whose `block_means` and `keep_best` serve this call."""
    if dtype == torch.float32 and _triton_runs_on(device):
        from attn_dispatch.patterns import _triton_steps

        if key_blocks <= _triton_steps.MOST_KEY_BLOCKS:
            return _triton_steps
    return _plain_steps


def _choose(
    q: Tensor,
    k: Tensor,
    q_sizes: Tensor | None,
    kv_sizes: Tensor | None,
    block_size: int,
    top_k: int | None,
    top_p: float | None,
    scale: float | None,
) -> Tensor:
    mask = _empty_mask(q, k, q_sizes, kv_sizes, block_size)
    if not mask.numel():
        return mask
    batch, heads, _, key_blocks = mask.shape
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    dtype = _inputs.score_dtype(q, k, scale)
    steps = _steps(q.device, dtype, key_blocks)
    q_means, k_means = q, k  # As a caller who has the means passes them.
    if block_size > 1 or not q.dtype == k.dtype == dtype:
        q_means = steps.block_means(q, q_sizes, block_size, dtype, skips_nan=True)
        k_means = steps.block_means(k, kv_sizes, block_size, dtype, skips_nan=False)
    if top_p is None or top_p == 1:  # Rounding must not cost `top_p=1` its last blocks.
        top_k, top_p = min(top_k or key_blocks, key_blocks), None
    rows = max(1, _inputs.most_scores(q.device) // (batch * heads * key_blocks))
    parts: Iterable[tuple[Tensor, Tensor]] = [(q_means, mask)]
    if rows < mask.shape[2]:
        parts = zip(q_means.split(rows, 2), mask.split(rows, 2), strict=True)
    for means, part in parts:
        with _inputs.without_autocast(q.device):
            scores = means.reshape(batch, k.shape[1], -1, q.shape[3]) @ k_means.mT
        steps.keep_best(scores.view(part.shape), scale, kv_sizes, top_k, top_p, part)
    if q_sizes is not None:
        mask &= q_sizes[:, None, :, None] > 0
    return mask


# One opaque op: a compiled model gets the same kernels, and no guard on a size.
_library = torch.library.Library("attn_dispatch", "FRAGMENT")
_library.define(
    "top_blocks(Tensor q, Tensor k, Tensor? q_sizes, Tensor? kv_sizes, SymInt block_size, "
    "SymInt? top_k, float? top_p, float? scale) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_library.impl("top_blocks", _choose, "CompositeExplicitAutograd")
torch.library.register_fake("attn_dispatch::top_blocks", _empty_mask, lib=_library)
