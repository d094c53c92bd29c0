"""What each of xFormers' biases means to `split_k`."""

import math
import sys
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import attn_dispatch as ad


class Kind(NamedTuple):
    keys: Literal["batch", "padded", "gappy"]
    """Where a sequence has its keys. All but "batch" lie end to end in a batch of one."""
    causal: bool
    top_left: bool = False
    """Causality counts from the first key, and not from the last."""


# By exact class name: xFormers need not be imported, and a subclass, which may mask more, is not
# mistaken for its parent.
_KINDS = {
    "LowerTriangularMask": Kind("batch", True, top_left=True),
    "LowerTriangularMaskWithTensorBias": Kind("batch", True, top_left=True),
    "LowerTriangularFromBottomRightMask": Kind("batch", True),
    "LowerTriangularFromBottomRightLocalAttentionMask": Kind("batch", True),
    "LocalAttentionFromBottomRightMask": Kind("batch", False),
    "BlockDiagonalPaddedKeysMask": Kind("padded", False),
    "BlockDiagonalCausalWithOffsetPaddedKeysMask": Kind("padded", True),
    "BlockDiagonalLocalAttentionPaddedKeysMask": Kind("padded", False),
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask": Kind("padded", True),
    "PagedBlockDiagonalPaddedKeysMask": Kind("padded", False),
    "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask": Kind("padded", True),
    "BlockDiagonalGappyKeysMask": Kind("gappy", False),
    "BlockDiagonalCausalWithOffsetGappyKeysMask": Kind("gappy", True),
    "PagedBlockDiagonalGappyKeysMask": Kind("gappy", False),
    "PagedBlockDiagonalCausalWithOffsetGappyKeysMask": Kind("gappy", True),
}


def kind_of(bias: Any) -> Kind:
    if bias is None or isinstance(bias, Tensor):
        return Kind("batch", False)
    name = type(bias).__name__
    if name not in _KINDS:
        raise ad.InvalidInputError(
            f"`attn_bias` is a {name}; expected None, a tensor or one of {', '.join(_KINDS)}."
        )
    return _KINDS[name]


def tensor_in(bias: Any, query: Tensor, key: Tensor) -> Tensor | None:
    """The additive part of a bias, with one axis of heads. What was expanded stays so."""
    tensor = bias if isinstance(bias, Tensor) else getattr(bias, "_bias", None)
    if tensor is None:
        return None
    heads, given = query.shape[2:-1], list(tensor.shape)
    full = [query.shape[0], *heads, query.shape[1], key.shape[1]]
    tensor = tensor.detach()
    if query.ndim == 5 and tensor.ndim == 4:
        tensor = tensor.unsqueeze(1)
    fits = all(m == 1 or m == n for m, n in zip(tensor.shape, full, strict=False))
    if tensor.ndim != len(full) or not fits or not tensor.is_floating_point():
        raise ad.InvalidInputError(
            f"`attn_bias` is {tensor.dtype} of shape {given}; expected a float tensor of shape "
            f"{full}, in which any size may be 1."
        )
    if query.ndim < 5:
        return tensor if query.ndim == 4 else tensor.unsqueeze(1)
    # Joining G and H can take a copy, which must not write out the other axes.
    tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    if tensor.shape[1:3] != (1, 1):
        tensor = tensor.expand(-1, *heads, -1, -1)
    return tensor.flatten(1, 2)


def _check_size(k: Tensor, bias: Any, kind: Kind) -> None:
    keys, (batch, total) = bias.k_seqinfo, k.shape[:2]
    if hasattr(bias, "block_tables"):
        if batch == 1 and total % bias.page_size == 0:
            return
        expected = f"whole pages of {bias.page_size}"
    elif kind.keys == "gappy":
        if batch == 1 and total >= keys.seqstart_py[-1]:
            return
        expected = f"{keys.seqstart_py[-1]}"
    else:
        spare = total - keys.seqlen.shape[0] * keys.padding
        # In a longer cache, xFormers' kernels disagree on where the second sequence starts.
        if batch == 1 and (spare == 0 or (spare > 0 and not any(keys.seqlen_py[1:]))):
            return
        expected = f"{keys.seqlen.shape[0]} x {keys.padding}"
    raise ad.InvalidInputError(
        f"`key` starts with axes {[batch, total]}; `attn_bias` describes a batch of 1 with "
        f"{expected} keys."
    )


def sequences(k: Tensor, v: Tensor, bias: Any, kind: Kind) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """A packed `[1,N,H,K]` cache as rows or pages, and the options that find a sequence's keys."""
    keys = bias.k_seqinfo
    rows, paged = keys.seqlen.shape[0], hasattr(bias, "block_tables")
    _check_size(k, bias, kind)
    options = {"kv_lens": keys.seqlen, "page_table": bias.block_tables if paged else None}
    if kind.keys == "gappy":
        options["kv_starts"] = keys.seqstart[:rows]
        # A paged bias holds the ends of its sequences, and the other their lengths.
        if not paged:
            options["kv_lens"] = options["kv_starts"] + keys.seqlen
            return k.expand(rows, -1, -1, -1), v.expand(rows, -1, -1, -1), options
    step = bias.page_size if paged else keys.padding
    if not paged and k.shape[1] > rows * step:
        k, v = k[:, : rows * step], v[:, : rows * step]
    return k[0].unflatten(0, (-1, step)), v[0].unflatten(0, (-1, step)), options


def reach(bias: Any) -> tuple[int, int] | None:
    """How many keys a local bias shows a query before its own, and how many after."""
    if hasattr(bias, "window_left"):
        left, right = bias.window_left, bias.window_right
    elif hasattr(bias, "_window_size"):
        left, right = bias._window_size - 1, 0
    else:
        return None
    # xFormers' kernels disagree on a negative left side. A negative right side is no limit.
    if left < 0:
        raise ad.InvalidInputError(
            f"`attn_bias` is local and shows a query {left} earlier keys; expected at least 0."
        )
    return left, sys.maxsize if right < 0 else right


def reversed_band(q: Tensor, keys: int, ends: Tensor | None, left: int, right: int) -> Tensor:
    """The bias of a window that looks ahead, for `[B,M,H,K]` queries in reverse order.

    It then depends on the sum of the two indices, so its rows overlap in one vector.
    """
    queries = q.shape[1]
    span = keys + queries
    last = keys - 1 if ends is None else ends[:, None].to(q.device, torch.int64) - 1
    offsets = torch.arange(span, device=q.device)[None] - last
    hidden = (offsets < -min(left, span)) | (offsets > min(right, span))
    line = torch.zeros_like(hidden, dtype=q.dtype).masked_fill(hidden, -math.inf)
    return line.as_strided((line.shape[0], 1, queries, keys), (span, span, 1, 1))
