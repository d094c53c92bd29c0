"""The two steps of `top_blocks` in plain torch, for any device."""

import math

import torch
from torch import Tensor


def block_means(
    x: Tensor, sizes: Tensor | None, block_size: int, dtype: torch.dtype, *, skips_nan: bool
) -> Tensor:
    """`[B,H,blocks,D]`: the mean of the first `sizes` `[B,blocks]` tokens of each block, or 0."""
    length = x.shape[2]
    block_size = min(block_size, length)
    tokens = torch.arange(length, device=x.device)
    valid = torch.ones(1, 1, length, 1, dtype=torch.bool, device=x.device)
    if sizes is not None:
        valid = (tokens % block_size < sizes[:, tokens // block_size])[:, None, :, None]
    if skips_nan:
        valid = valid & ~x.isnan()
    if sizes is not None or skips_nan:
        x = x.where(valid, 0)
    return _block_sums(x, block_size, dtype) / _block_sums(valid, block_size, dtype).clamp(min=1)


def _block_sums(x: Tensor, block_size: int, dtype: torch.dtype) -> Tensor:
    whole = x.shape[2] // block_size * block_size
    sums = [x[:, :, :whole].unflatten(2, (-1, block_size)).sum(3, dtype=dtype)]
    if whole < x.shape[2]:
        sums.append(x[:, :, whole:].sum(2, keepdim=True, dtype=dtype))
    return torch.cat(sums, 2)


def keep_best(
    products: Tensor,
    scale: float,
    kv_sizes: Tensor | None,
    top_k: int | None,
    top_p: float | None,
    mask: Tensor,
) -> None:
    """Fills `mask` from the products of the means, both `[B,H,rows,key blocks]`."""
    # A key that holds NaN ranks first, so that it shows in the output as it would without a mask.
    scores = (products * scale).nan_to_num(nan=torch.finfo(products.dtype).max)
    if kv_sizes is not None:
        scores.masked_fill_(kv_sizes[:, None, None] <= 0, -math.inf)
    ranked, places = scores.sort(dim=-1, descending=True, stable=True)
    kept = ranked > -math.inf
    if top_p is None:
        kept[..., top_k:] = False
    else:
        kept[..., 1:] &= ranked.softmax(-1).cumsum(-1)[..., :-1] < top_p
    mask.scatter_(-1, places, kept)
